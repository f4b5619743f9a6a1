"""The speed of the tuned modules alone, in this process, and the cost of our Python around them."""

import time
from collections.abc import Callable
from typing import Any

import torch

import aitune_triton
from aitune_triton.backends.tensorrt.runner import TensorRTRunner
from aitune_triton.runtime.graphs.onnx_runner import OnnxRunner
from aitune_triton.runtime.graphs.proxy import Proxy
from benchmarks.workloads import Workload

_ROWS = 16


class Timer:
    def __init__(self, *classes: Any) -> None:
        self.seconds, self.calls = 0.0, 0
        for cls in classes:
            cls.__call__ = self._timed(cls.__call__)

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            self.calls += 1
            return result

        return call


IN_GRAPHS, IN_MODULES = Timer(OnnxRunner, TensorRTRunner), Timer(Proxy)


class Limit:
    def __init__(self, workload: Workload) -> None:
        source = workload.source()
        model = source.load_model()
        # By length, so that a batch holds little padding.
        rows = sorted((row.decode() if workload.is_text else row for row in workload.rows()[:_ROWS]), key=len)
        self._batchings = [[rows[n : n + size] for n in range(0, _ROWS, size)] for size in (1, 2, 4, 8)]
        if hasattr(source, "preprocess"):
            self._run = lambda batch: source.run(model, **source.preprocess(model, batch))
        else:
            self._run = lambda batch: source.run(model, batch)
        calls = [(batches[end],) for batches in self._batchings[::3] for end in (0, -1)]
        heavy = aitune_triton.inspect(model, calls, self._run, 1, 0).get_modules(0.05)
        aitune_triton.tune(aitune_triton.wrap(model, heavy), calls, self._run, backends="onnxruntime")
        self.overheads_ms: list[float] = []

    @torch.no_grad()
    def rows_per_second(self) -> float:
        """At the best batch size."""
        speeds = []
        for batches in self._batchings:
            IN_GRAPHS.seconds = IN_MODULES.seconds = IN_MODULES.calls = 0
            for batch in batches:
                self._run(batch)
            speeds.append(_ROWS / IN_GRAPHS.seconds)
            if batches is self._batchings[0]:
                self.overheads_ms.append(1e3 * (IN_MODULES.seconds - IN_GRAPHS.seconds) / IN_MODULES.calls)
        return max(speeds)
