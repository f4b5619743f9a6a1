"""How much memory a long prompt adds to a server: a tiny Llama's, whose cache is only 4 MB, and SmolLM2's."""

import functools
import random
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import psutil
import torch

from aitune_triton.records.manifest import read_versions
from aitune_triton.server.lifetime import running_server
from benchmarks.workloads import WORK, build

from .conversations import message, repository_of_ours, serving

MODEL = Path(__file__).with_name("tiny_llama.py")


def resident_megabytes(processes=None):
    """Leaves out mapped files. Each graph maps the weights anew, and they would count again on its first call."""
    memories = [process.memory_info() for process in processes or psutil.Process().children(recursive=True)]
    return sum(memory.rss - memory.shared for memory in memories) / 1e6


def with_peak_megabytes(call):
    """Returns a call's result, and the most memory that the servers held while it ran."""
    processes, peak = psutil.Process().children(recursive=True), 0
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(call)
        while not answer.done():
            peak = max(peak, resident_megabytes(processes))
            time.sleep(0.02)
    return answer.result(), peak


def tiny_llama():
    repository = build(MODEL, WORK / "generation" / "tiny_llama", "--name=ours", "--no-perf")
    (manifest,), source = read_versions(repository / "ours"), runpy.run_path(str(MODEL))
    model, draw = source["load_model"](), np.random.default_rng(0)
    with running_server(repository) as server:
        entry = server.entry(manifest)
        client = entry.connect()
        entry.send(client, {"ids": draw.integers(1, 128, (1, 10))})
        before = resident_megabytes()
        for length in (4000, 8000):
            ids = draw.integers(1, 128, (1, length))
            answer, peak = with_peak_megabytes(functools.partial(entry.send, client, {"ids": ids}))
            is_equal = answer["output"].tolist() == source["run"](model, torch.from_numpy(ids)).tolist()
            print(f"{length} tokens add {peak - before:.0f} MB at the peak. The tokens are PyTorch's: {is_equal}.")


def smollm2(reuse):
    repository, conversation = repository_of_ours(reuse), [message("user", 8000, random.Random(0))]
    for name in ("eager", "ours"):
        with serving(repository, [name]) as ways:
            before, start = resident_megabytes(), time.perf_counter()
            reply, peak = with_peak_megabytes(functools.partial(ways[name], conversation, 8))
            seconds = time.perf_counter() - start
            print(f"SmolLM2, {name}: 8000 tokens add {peak - before:.0f} MB, take {seconds:.0f} s: {reply.text!r}")
            turn = [{"role": "assistant", "content": reply.text}, message("user", 50, random.Random(1))]
            reply = ways[name]([*conversation, *turn], 8)
            print(f"The next turn takes {sum(reply.waits):.1f} s: {reply.text!r}")


@click.command()
@click.option("--reuse", is_flag=True, help="Keep SmolLM2's repository of the last run.")
def main(reuse):
    tiny_llama()
    smollm2(reuse)


if __name__ == "__main__":
    main()
