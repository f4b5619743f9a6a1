import functools
import weakref

import torch
from torch import nn

from aitune_triton.host.machine import release_memory
from aitune_triton.runtime.graphs.onnx_runner import OnnxRunner
from tests.support.modules import tuned


def test_no_graph_stays_open_after_tuning_though_a_library_keeps_the_modules_forward(tmp_path, monkeypatch):
    runners, opening, kept = weakref.WeakSet(), OnnxRunner.__init__, functools.cache(id)
    monkeypatch.setattr(OnnxRunner, "__init__", lambda runner, *given: runners.add(runner) or opening(runner, *given))

    def run(model, x):
        kept(functools.partial(model.forward))
        return model(x)

    assert tuned(nn.Linear(2, 2), [torch.randn(1, 2)], tmp_path, steps={"run": run}, layout="glue").modules
    release_memory()
    assert not runners
