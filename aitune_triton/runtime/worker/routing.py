"""Sends each tuned module's calls to its graphs: other Triton models, or files that run in this process."""

import functools
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..graphs.guard import Runner, Tensors, chain
from ..graphs.hardware import why_unmet
from ..graphs.module_state import FrozenState, count_writes_through_data
from ..graphs.proxy import Proxy
from ..graphs.run_step import WHOLE_RUN, through_run_step
from ..pipeline import Pipeline
from ..specs import GraphModel, Joining, ServedGraph, Serving
from .interleaving.joining import Call, Joiner, with_masks
from .interleaving.scheduler import Scheduler
from .occupancy import Occupancy
from .remote_graph import piecewise, remote_graph
from .tally import Metric
from .triton_link import TritonLink


def route_modules(
    pipeline: Pipeline,
    serving: Serving,
    folder: Path,
    link: TritonLink,
    before_call: Callable[[], None],
    scheduler: Scheduler | None = None,
    occupancy: Occupancy | None = None,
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

    def on_unfit(path: str, name: str, reason: str) -> None:
        instead = "Its calls go to the next proven graph, or else to PyTorch"
        link.log_warning(f"graph {name} of module {path or '(root)'!r} is not used: {reason}. {instead}.")

    def runner(step: GraphModel) -> Runner:
        if step.file is None or step.runner is None:
            return piecewise(remote_graph(step, link), step)
        with_threads = functools.partial(pkgutil.resolve_name(step.runner), folder / step.file, serving.device)
        own = with_threads(serving.graph_threads)
        return piecewise(occupancy.either(with_threads(serving.graph_threads_alone), own) if occupancy else own, step)

    count_writes_through_data()
    for path, proven in serving.modules.items():
        graphs = _for_this_machine(proven, serving.device, functools.partial(on_unfit, path))
        runners = [chain(list(map(runner, graph.steps))) for graph in graphs]
        runners = _through(scheduler, modules[path], graphs, runners) if scheduler else runners
        routes = [(graph.contract, run) for graph, run in zip(graphs, runners, strict=True)]
        hooks = functools.partial(on_fallback, path), functools.partial(on_call, path)
        Proxy(modules[path], routes, pipeline.classes, *hooks).install()
        count(path, "pytorch", 0)  # An alert on a rise needs a series that starts at zero.
    return pipeline


def _for_this_machine(
    graphs: Sequence[ServedGraph], device: str, on_unfit: Callable[[str, str], None]
) -> list[ServedGraph]:
    """Without those that cannot run here, and without their backups where they can."""
    kept: dict[int, ServedGraph] = {}
    for place, graph in enumerate(graphs):
        if unfit := [(step.name, reason) for step in graph.steps if (reason := why_unmet(step.needs, device))]:
            on_unfit(*unfit[0])
        elif all(graph.contract != earlier.contract for earlier in kept.values()):
            kept[place] = graph

    def renumbered(joining: Joining | None) -> Joining | None:
        return replace(joining, graph=list(kept).index(joining.graph)) if joining and joining.graph in kept else None

    return [replace(graph, joining=renumbered(graph.joining)) for graph in kept.values()]


def _through(
    scheduler: Scheduler, module: torch.nn.Module, graphs: Sequence[ServedGraph], runners: Sequence[Runner]
) -> list[Runner]:
    """Runners whose calls wait for those of other requests."""
    joiners = {}
    for place, graph in enumerate(graphs):
        if graph.joining and graph.joining.graph == place:
            names, rows = [port.name for port in graph.steps[0].inputs], graph.steps[0].max_batch_size
            joiners[place] = Joiner(runners[place], graph.contract, names, rows, graph.joining.lengths)

    def waiting(place: int, joining: Joining | None) -> Runner:
        # The proxy has looked at what this graph froze, and the one that joins may have frozen more.
        reads = graphs[joining.graph].contract.reads if joining else None
        state = FrozenState(module, reads) if reads and reads != graphs[place].contract.reads else None

        def make_call(feed: Tensors, alone: Callable[[], Tensors]) -> Call:
            if joining is None or (state and state.has_changed()):
                return Call(alone, None, feed)
            return Call(alone, joiners[joining.graph], with_masks(feed, joining.masks))

        def run(feed: Tensors) -> Tensors:
            alone = functools.partial(runners[place], feed)
            return scheduler.call(functools.partial(make_call, feed, alone), alone)

        return run

    return [waiting(place, graph.joining) for place, graph in enumerate(graphs)]
