"""32 clients that stream, leave and send bad requests, on a small random Llama that generates in a thread."""

import itertools
import runpy

import click
import numpy as np
import torch
from tritonclient.utils import InferenceServerException

from aitune_triton.records.manifest import read_manifests
from aitune_triton.server.lifetime import running_server
from benchmarks.soaking import soak
from benchmarks.workloads import WORK, build
from tests.support.clients import counted

_CLIENTS, _PROMPTS, _MAX_TOKENS = 32, 100, 40
_BAD = [
    {"ids": np.array([[5, 4000]]), "count": np.array(5)},
    {"ids": np.array([[5, 6]]), "count": np.array(-1)},
    {"ids": np.array([[0.5]]), "count": np.array(5)},
    {"count": np.array(5)},
]
SOURCE = """
import queue, threading
import torch
from transformers import LlamaConfig, LlamaForCausalLM

class Streamer(queue.Queue):
    def end(self):
        self.put(None)

def load_model():
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    return LlamaForCausalLM(LlamaConfig(vocab_size=99, initializer_range=0.2, pad_token_id=1, **sizes)).eval()

def run(model, ids, count):
    streamer = Streamer()
    options = dict(attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, streamer=streamer)
    threading.Thread(target=model.generate, args=(ids,), kwargs=options).start()
    streamer.get()  # The prompt.
    while (token := streamer.get()) is not None:
        yield {"token": token}

def sample_inputs():
    return [(torch.randint(3, 99, (1, 4)), 3), (torch.randint(3, 99, (1, 11)), 6)]
"""


def outcome_of_one(entry, draw, expected):
    """A tenth of the requests are bad, and a fifth of the clients leave early."""
    chance, (ids, tokens), count = draw.random(), draw.choice(expected), draw.randint(1, _MAX_TOKENS)
    is_bad, wanted = chance < 0.1, draw.randint(1, count) if chance > 0.8 else None
    responses = entry.stream(draw.choice(_BAD) if is_bad else {"ids": ids, "count": np.array(count)})
    try:
        received = [response["token"].item() for response in itertools.islice(responses, wanted)]
    except InferenceServerException:
        return "bad, and refused" if is_bad else "good, but refused"
    finally:
        responses.close()
    if is_bad or received != tokens[:count][:wanted]:
        return "wrong"
    return "right, and left" if wanted else "right"


@click.command()
@click.option("--minutes", default=10)
def main(minutes):
    (folder := WORK / "stream_soak").mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(SOURCE)
    repository = build(folder / "model.py", folder, "--no-perf", "--backend=onnxruntime")
    source = runpy.run_path(str(folder / "model.py"))
    model = source["load_model"]()
    prompts = [torch.randint(3, 99, (1, 2 + number % 40)) for number in range(_PROMPTS)]
    expected = [(ids.numpy(), [r["token"].item() for r in source["run"](model, ids, _MAX_TOKENS)]) for ids in prompts]
    with running_server(repository) as server:
        entry = server.entry(*read_manifests(repository))
        outcomes = soak(server, _CLIENTS, minutes, lambda draw: outcome_of_one(entry, draw, expected))
        print(f"Calls that joined requests: {counted(server.metrics_url, 'aitune_merged_calls_total'):.0f}")
    raise SystemExit(bool(outcomes["wrong"] or outcomes["good, but refused"]))


if __name__ == "__main__":
    main()
