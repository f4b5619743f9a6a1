import functools
import weakref

import torch
from torch import nn

from aitune_triton.host.machine import release_memory
from aitune_triton.runtime.graphs.guard import UnprovenError
from aitune_triton.runtime.graphs.onnx_runner import OnnxRunner
from aitune_triton.runtime.graphs.proxy import Proxy
from aitune_triton.runtime.state.frozen import CHANGED_STATE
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


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.second(self.first(x))


def test_a_graph_that_no_call_reaches_gives_way_to_its_modules_children(tmp_path, monkeypatch):
    module, through_graph = Layers(), Proxy.through_graph

    def declining(proxy, arguments):
        if proxy.module is module:
            raise UnprovenError(CHANGED_STATE)
        return through_graph(proxy, arguments)

    monkeypatch.setattr(Proxy, "through_graph", declining)
    tuning = tuned(module, [torch.randn(1, 2)], tmp_path, layout="glue")

    assert f"every call of the model ran in PyTorch, as {CHANGED_STATE}" in tuning.left_in_pytorch[""]
    assert {part.path for part in tuning.modules} == {"first", "second"}
