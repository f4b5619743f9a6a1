"""A worker's duties on a GPU, with PyTorch's own CUDA calls replaced."""

import threading

import torch

from aitune_triton.runtime.graphs import gpu_settings
from tests.support.worker import working


def test_each_request_runs_on_the_workers_gpu(monkeypatch):
    current = threading.local()
    monkeypatch.setattr(gpu_settings, "_workers_gpu", 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "gpu", index))
    with working(lambda model, word: [str(getattr(current, "gpu", 0))]) as worker:
        assert worker.ask("a", "b") == ["1", "1"]


def test_a_failed_kernel_ends_the_worker_once_its_request_is_answered(monkeypatch):
    has_asserted, has_ended = threading.Event(), threading.Event()

    def synchronize():
        if has_asserted.is_set():
            raise RuntimeError("CUDA error: device-side assert triggered")

    def run(model, word):
        if word == ["assert"]:
            has_asserted.set()
        return [str(int(word[0]))]

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(threading, "excepthook", lambda _: has_ended.set())  # A real worker's hook exits.
    with working(run) as worker:
        assert "invalid literal" in worker.send("an ordinary error").result(60).message
        assert worker.send("1").result(60) == "1"
        assert not has_ended.is_set()
        assert "invalid literal" in worker.send("assert").result(60).message
        assert has_ended.wait(60)
