"""Checks on a live Triton. Each build is a new process, as one that has started CUDA cannot be forked."""

import subprocess
import sys

import numpy as np
from tritonclient.utils import InferenceServerException

from tests.support.clients import connected, infer
from tests.support.commands import ROOT, read_report, write_model

TOKENS = """
def load_model(): return nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64)).to({device!r})
def sample_inputs(): return [torch.randint(50, (2, length), device={device!r}) for length in (4, 9)]
"""
STREAM = """
from transformers import LlamaConfig, LlamaForCausalLM

def load_model():
    sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_hidden_layers=2)
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, max_position_embeddings=64, **sizes)).to({device!r})

def run(model, prompt):
    tokens, cache = prompt.to(model.device), None
    for _ in range(4):
        step = model(tokens, past_key_values=cache, use_cache=True)
        tokens, cache = step.logits[:, -1:].argmax(2), step.past_key_values
        yield tokens

def sample_inputs(): return [torch.randint(100, (1, length)) for length in (4, 9)]
"""


def command(*arguments):
    subprocess.run([sys.executable, "-m", "aitune_triton", *arguments], cwd=ROOT, stdout=sys.stderr, check=True)


def build(source, flags, device, folder):
    """Builds a repository, which checks its answers on a server."""
    write_model(folder, source.format(device=device))
    usual = [f"--device={device}", "--no-perf", "--min-share=0", "--no-cache"]
    command("build", folder / "model.py", "--out", folder / "repo", *flags, *usual)
    assert all(read_report(folder)["validation"]["executions"].values())


def tokens(flags, device, folder):
    """Sends a token that is out of range, which must not cost the next request its answer."""
    build(TOKENS, flags, device, folder)
    with connected(folder / "repo") as client:
        try:
            answer = infer(client, {"input": np.array([[1, 50, 2, 3]])})
        except InferenceServerException:
            command("verify", folder / "repo", "--url", client.server.url)
        else:
            raise AssertionError(f"a token out of range was answered: {answer}")


def stream(flags, device, folder):
    build(STREAM, flags, device, folder)


def on_the_second_gpu(flags, device, folder):
    tokens(flags, "cuda:1", folder)
