"""Tunes a live module as a build would, without a server."""

import contextlib

import torch

from aitune_triton.api.live_object import as_user_model
from aitune_triton.backends.onnxruntime import OnnxRuntime
from aitune_triton.backends.target import choose_target
from aitune_triton.records.options import BuildOptions, TuneOptions
from aitune_triton.runtime.graphs.proxy import Proxy
from aitune_triton.runtime.graphs.stand_in import installed
from aitune_triton.runtime.values.class_names import ClassTable
from aitune_triton.runtime.values.discovery import find_modules
from aitune_triton.tuning.replay import open_routes
from aitune_triton.workflow.stopwatch import Stopwatch
from aitune_triton.workflow.tuning_driver import tune_model

ONNX = (OnnxRuntime(),)


def tuned(module, samples, folder, table=ONNX, steps=None, **options):
    tuning = TuneOptions(device="cpu", min_share=0, **{"backends": tuple(b.name for b in table)} | options)
    build = BuildOptions("model", folder / "repo", folder, tuning, perf=False, cache=False)
    for found in find_modules(module).values():
        found.module.eval()
    with as_user_model(module, samples, steps or {}) as model:
        return tune_model(model, build, choose_target(tuning, table), folder / "tuning", Stopwatch()).tuning


@contextlib.contextmanager
def in_graphs(module, tuning):
    """Yields the reasons for which calls have run in PyTorch."""
    fallbacks, target = [], choose_target(TuneOptions(device="cpu"), ONNX)
    proxies = [
        Proxy(module.get_submodule(part.path), open_routes(part, target), ClassTable(), fallbacks.append)
        for part in tuning.modules
    ]
    with installed(proxies), torch.no_grad():
        yield fallbacks


def assert_graphs_answer(module, tuning, calls):
    with torch.no_grad():
        expected = [module(*call) for call in calls]
    with in_graphs(module, tuning) as fallbacks:
        torch.testing.assert_close([module(*call) for call in calls], expected, rtol=1e-3, atol=1e-4)
    assert fallbacks == []
