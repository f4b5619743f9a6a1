"""How much memory one prompt of 8,000 tokens adds to the server of a tiny Llama, whose cache is only 4 MB."""

import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from aitune_triton.records.manifest import read_versions
from aitune_triton.server.lifetime import running_server
from benchmarks.workloads import WORK, build

MODEL = Path(__file__).with_name("tiny_llama.py")


def resident_megabytes():
    return sum(process.memory_info().rss for process in psutil.Process().children(recursive=True)) / 1e6


def main():
    repository = build(MODEL, WORK / "generation" / "tiny_llama", "--name=ours", "--no-perf")
    (manifest,), source = read_versions(repository / "ours"), runpy.run_path(str(MODEL))
    model, draw = source["load_model"](), np.random.default_rng(0)
    with running_server(repository) as server, ThreadPoolExecutor(1) as pool:
        entry = server.entry(manifest)
        client = entry.connect()
        entry.send(client, {"ids": draw.integers(1, 128, (1, 10))})
        before = peak = resident_megabytes()
        for length in (4000, 8000):
            ids = draw.integers(1, 128, (1, length))
            answer = pool.submit(entry.send, client, {"ids": ids})
            while not answer.done():
                peak = max(peak, resident_megabytes())
                time.sleep(0.005)
            is_equal = answer.result()["output"].tolist() == source["run"](model, torch.from_numpy(ids)).tolist()
            print(f"{length} tokens add {peak - before:.0f} MB at the peak. The tokens are PyTorch's: {is_equal}.")


if __name__ == "__main__":
    main()
