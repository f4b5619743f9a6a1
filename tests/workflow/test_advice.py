from dataclasses import replace

import torch
from torch._subclasses import FakeTensorMode

from aitune_triton.backends.table import BACKENDS
from aitune_triton.backends.target import choose_target
from aitune_triton.records.options import TuneOptions
from aitune_triton.runtime.pipeline import Pipeline
from aitune_triton.workflow.advice import early_advice


def test_float16_on_a_cpu_gets_the_line_to_change():
    target = choose_target(TuneOptions(device="cpu"), BACKENDS)
    (advice,) = early_advice(Pipeline(torch.nn.Linear(2, 2).half(), {}), target)
    assert "dtype=torch.float32" in advice
    assert list(early_advice(Pipeline(torch.nn.Linear(2, 2), {}), target)) == []


def test_a_model_that_is_not_where_its_graphs_will_run_gets_a_note():
    target = replace(choose_target(TuneOptions(device="cpu"), BACKENDS), device="cuda:1")
    with FakeTensorMode():
        layers = {
            device: torch.nn.ParameterList([torch.nn.Parameter(torch.empty(2, device=device), requires_grad=False)])
            for device in ("cpu", "cuda:0", "cuda:1")
        }
    steps = {"run": lambda model, x: x}
    advice = {device: " ".join(early_advice(Pipeline(layer, steps), target)) for device, layer in layers.items()}
    assert "run on cuda:1, but the model is on the CPU" in advice["cpu"]
    assert "the model is on cuda:0" in advice["cuda:0"]
    assert advice["cuda:1"] == ""


def test_a_newer_pytorch_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    (advice,) = early_advice(Pipeline(torch.nn.Linear(2, 2), {}), choose_target(TuneOptions(device="cpu"), BACKENDS))
    assert "the newest tested" in advice
