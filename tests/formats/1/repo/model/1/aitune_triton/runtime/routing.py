"""Sends each tuned module's calls to its graphs: other Triton models, or files that run in this process."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import triton_python_backend_utils as pb_utils

from .discovery import find_modules
from .gate import Runner, chain
from .module_state import WriteCounter
from .pipeline import Pipeline
from .proxy import Proxy, install_for_good
from .remote_graph import RemoteGraph
from .run_step import WHOLE_RUN, through_run_step
from .specs import GraphModel, Serving


def route_modules(pipeline: Pipeline, serving: Serving, folder: Path, before_call: Callable[[], None]) -> Pipeline:
    modules = {path: found.module for path, found in find_modules(pipeline.model).items()}
    if WHOLE_RUN in serving.modules:
        pipeline, modules[WHOLE_RUN] = through_run_step(pipeline)
    logged: set[tuple[str, str]] = set()

    def log_fallback(path: str, reason: str) -> None:
        if (kind_of_reason := (path, re.sub(r"[-\d.e]+", "", reason))) not in logged:
            logged.add(kind_of_reason)
            pb_utils.Logger.log_warn(f"module {path or '(root)'!r} runs in PyTorch for calls like this one: {reason}")

    def runner(step: GraphModel) -> Runner:
        if step.file is None:
            return RemoteGraph(step)
        from .onnx_runner import OnnxRunner  # Without such files, the server needs no onnxruntime package.

        return OnnxRunner(folder / step.file, serving.device, serving.graph_threads)

    install_for_good(
        [
            Proxy(
                modules[path],
                [(graph.contract, chain(list(map(runner, graph.steps)))) for graph in graphs],
                pipeline.classes,
                functools.partial(log_fallback, path),
                before_call,
            )
            for path, graphs in serving.modules.items()
        ],
        WriteCounter(),
    )
    return pipeline
