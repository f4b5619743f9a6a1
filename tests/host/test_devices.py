import pytest
import torch

from aitune_triton.errors import MissingError
from aitune_triton.host.devices import choose_device
from aitune_triton.host.machine import hardware


def test_a_gpu_that_cuda_cannot_start_is_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto") == "cpu"
    with pytest.raises(MissingError, match="sees 0"):
        choose_device("cuda")


def test_each_kind_of_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", {"cuda:0": "A", "cuda:1": "B", "cuda:2": "B"}.get)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert choose_device("cuda:2") == "cuda:2"
    assert hardware()["gpu"] == "A (compute capability 9.0), B (compute capability 9.0)"
