"""Sends each tuned module's calls to its graphs: other Triton models, or files that run in this process."""

import functools
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path

from ..dispatch.guard import Runner, chain
from ..dispatch.module_state import count_writes_through_data
from ..dispatch.proxy import Proxy
from ..dispatch.run_step import WHOLE_RUN, through_run_step
from ..pipeline import Pipeline
from ..specs import GraphModel, Serving
from .remote_graph import piecewise, remote_graph
from .tally import Metric
from .triton_link import TritonLink


def route_modules(
    pipeline: Pipeline, serving: Serving, folder: Path, link: TritonLink, before_call: Callable[[], None]
) -> Pipeline:
    modules = {path: found.module for path, found in pipeline.modules.items()}
    if WHOLE_RUN in serving.modules:
        pipeline, modules[WHOLE_RUN] = through_run_step(pipeline)
    logged: set[tuple[str, str]] = set()

    def count(path: str, route: str, amount: int) -> None:
        link.tally.add(Metric.MODULE_CALLS, amount, module=path or "(root)", route=route)

    def on_call(path: str) -> None:
        before_call()
        count(path, "graph", 1)

    def on_fallback(path: str, reason: str) -> None:
        count(path, "graph", -1)
        count(path, "pytorch", 1)
        if (kind_of_reason := (path, re.sub(r"[-\d.e]+", "", reason))) not in logged:
            logged.add(kind_of_reason)
            link.log_warning(f"module {path or '(root)'!r} runs in PyTorch for calls like this one: {reason}")

    def runner(step: GraphModel) -> Runner:
        if step.file is None or step.runner is None:
            return piecewise(remote_graph(step, link), step)
        own: Runner = pkgutil.resolve_name(step.runner)(folder / step.file, serving.device, serving.graph_threads)
        return piecewise(own, step)

    count_writes_through_data()
    for path, graphs in serving.modules.items():
        routes = [(graph.contract, chain(list(map(runner, graph.steps)))) for graph in graphs]
        hooks = functools.partial(on_fallback, path), functools.partial(on_call, path)
        Proxy(modules[path], routes, pipeline.classes, *hooks).install()
        count(path, "pytorch", 0)  # An alert on a rise needs a series that starts at zero.
    return pipeline
