import pytest
import torch
from torch._subclasses import FakeTensorMode

from aitune_triton.backends import tensorrt
from aitune_triton.backends.table import BACKENDS
from aitune_triton.backends.target import choose_target
from aitune_triton.errors import MissingError
from aitune_triton.host.devices import device_choices, device_of
from aitune_triton.host.machine import hardware
from aitune_triton.records.options import TuneOptions
from aitune_triton.runtime.graphs import onnx_session


def test_a_gpu_that_cuda_cannot_start_is_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device_choices("auto") == ["cpu"]
    with pytest.raises(MissingError, match="sees 0"):
        device_choices("cuda")


def test_each_kind_of_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", {"cuda:0": "A", "cuda:1": "B", "cuda:2": "B"}.get)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert device_choices("cuda:2") == ["cuda:2"]
    assert hardware()["gpu"] == "A (compute capability 9.0), B (compute capability 9.0)"


def test_a_model_is_on_the_gpu_that_holds_most_of_it():
    with FakeTensorMode():
        sizes = {"cpu": 100, "cuda:0": 2, "cuda:1": 5}
        parts = [torch.nn.Module() for _ in sizes]
        for part, (device, size) in zip(parts, sizes.items(), strict=True):
            part.register_buffer("weight", torch.empty(size, device=device))
    assert (device_of(parts), device_of(parts[:1])) == ("cuda:1", "cpu")


def test_auto_follows_the_model_unless_a_named_backend_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(tensorrt, "_installed_version", lambda: "10.13.3.9")
    monkeypatch.setattr(onnx_session, "has_cuda_provider", lambda: False)
    on_the_cpu = choose_target(TuneOptions(), BACKENDS, "cpu")
    assert on_the_cpu.device == "cpu"
    assert any("To use the GPU, move it" in note for note in on_the_cpu.notes)
    assert choose_target(TuneOptions(), BACKENDS, "cuda:1").device == "cuda:1"
    assert choose_target(TuneOptions(("tensorrt",)), BACKENDS, "cpu").device == "cuda:0"
    with pytest.raises(MissingError, match="onnxruntime-gpu"):
        choose_target(TuneOptions(("onnxruntime",)), BACKENDS, "cuda:0")
