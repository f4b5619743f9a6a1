"""A model whose weights are in bfloat16, on a CPU; and the limits on tuning that such a model showed the need for."""

import numpy as np
import torch
from torch import nn

from aitune_triton.records.tuning import Status
from tests.support.clients import connected, infer
from tests.support.commands import build, read_report, without_validation
from tests.support.modules import tuned

# The lock keeps the model from being saved, so the server has to convert it too.
SOURCE = """
import threading

def load_model():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[256.0, 1.0]])
    return {"net": nn.Sequential(layer).bfloat16(), "head": layer, "lock": threading.Lock()}

def run(model, x):
    y = model["net"](x.to(torch.bfloat16))
    return {"sum": y, "rounded": y.bfloat16(), "again": model["head"].weight.dtype == torch.float32}

def sample_inputs(): return [torch.randn(2, 2, dtype=torch.bfloat16)]
"""


def test_it_runs_on_graphs_and_gives_the_fp32_answer(tmp_path):
    said = build(tmp_path, SOURCE, prepare=[without_validation]).ok().said
    assert "judged against PyTorch's fp32 answers" in said
    assert read_report(tmp_path)["left_in_pytorch"] == {}
    with connected(tmp_path / "repo") as client:
        answer = infer(client, {"x": np.ones((1, 2), "f")})
    assert {name: value.item() for name, value in answer.items()} == {"sum": 257, "rounded": 256, "again": True}
    assert answer["sum"].dtype == answer["rounded"].dtype == np.float32


def network():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 2))


def test_a_live_model_gets_its_own_weights_back(tmp_path):
    module = network().bfloat16()
    tuning = tuned(module, [torch.randn(2, 4)], tmp_path)
    assert [part.precision for part in tuning.modules] == ["fp32"]
    assert module(torch.ones(1, 4, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_code_that_needs_bf16_keeps_it_and_a_refusal_holds_for_the_children(tmp_path):
    steps = {"run": lambda model, x: model(x.bfloat16()) @ torch.ones(2, 2, dtype=torch.bfloat16)}
    tuning = tuned(network().bfloat16(), [torch.randn(2, 4)], tmp_path, steps=steps, layout="glue")
    assert "stays in bf16, as its code fails with fp32 weights" in " ".join(tuning.notes)
    assert [attempt.module for attempt in tuning.attempts if attempt.status != Status.NOT_RUN] == [""]
    assert "onnxruntime has refused bfloat16" in tuning.left_in_pytorch["0.1"]


def test_nothing_is_started_once_the_time_is_up(tmp_path):
    tuning = tuned(network(), [torch.randn(2, 4)], tmp_path, tune_time=1e-6)
    assert not tuning.modules
    assert tuning.left_in_pytorch == {"": "tuning was stopped after 1e-06 s; --tune-time allows more"}
