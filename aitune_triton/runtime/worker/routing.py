"""Sends each tuned module's calls to its graphs: other Triton models, or files that run in this process."""

import functools
import math
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..graphs.chunks import ChunkRunner
from ..graphs.guard import Runner, Tensors, chain
from ..graphs.hardware import why_unmet
from ..graphs.lent_weights import lending
from ..graphs.lookahead import LookaheadRunner
from ..graphs.proxy import Proxy
from ..graphs.run_step import WHOLE_RUN, through_run_step
from ..graphs.stand_in import ForwardStandIn
from ..graphs.stateful_step import StatefulStep
from ..pipeline import Pipeline
from ..specs import Chunking, GraphModel, Joining, Lookahead, Reads, ServedGraph, Serving
from ..state.frozen import FrozenState
from ..values.merging import in_pieces
from .batching import Batcher, Lane, inputs_of, most_row_seconds, with_masks
from .cache_budget import CacheBudget
from .lanes import cores_of, may_use_lanes
from .prompts import Prompts
from .relay_link import RelayLink
from .remote_graph import remote_graph
from .replies import Replies
from .tally import Metric, Tally
from .tasks import GraphCall
from .turns import Turns

_Link = TypeVar("_Link", Joining, Chunking, Lookahead)


def route_modules(
    pipeline: Pipeline,
    serving: Serving,
    folder: Path,
    link: RelayLink,
    turns: Turns,
    budget: CacheBudget,
    lends_weights: bool,
) -> Pipeline:
    """Puts the graphs in place of the tuned modules, and returns the pipeline that calls them."""
    found = pipeline.modules
    modules = {path: each.module for path, each in found.items()}
    if WHOLE_RUN in serving.modules:
        pipeline, modules[WHOLE_RUN] = through_run_step(pipeline)
    steps = {path: StatefulStep(modules[path], adapter) for path, adapter in serving.adapters.items()}
    for step in steps.values():
        step.stand_in.install()
    modules |= steps
    prompts = Prompts(turns, budget, link.tally)

    def open_step(step: GraphModel, threads: int = serving.graph_threads) -> Runner:
        if step.file is None or step.runner is None:
            return remote_graph(step, link)
        opened: Runner = pkgutil.resolve_name(step.runner)(folder / step.file, serving.device, threads)
        return opened

    def open_lane(graph: ServedGraph) -> Lane:
        return Lane(chain([open_step(step, threads=1) for step in graph.steps]), cores_of(serving))

    for path, proven in serving.modules.items():
        log = _ModuleLog(path or "(root)", link, turns)
        graphs = _with_shared_reads(_for_this_machine(proven, serving.device, log.on_unfit))
        with lending(modules[path] if lends_weights else None):
            opened = [chain(list(map(open_step, graph.steps))) for graph in graphs]
            lanes = {n: open_lane(g) for n, g in enumerate(graphs) if may_use_lanes(n, g, modules[path], serving)}
        scheduled = _ScheduledGraphs(turns, prompts, modules[path], graphs, opened, lanes, serving.device)
        routes = list(zip((graph.contract for graph in graphs), scheduled.make_runners(link.tally), strict=True))
        Proxy(modules[path], routes, pipeline.classes, log.on_fallback, log.on_call).install()
    in_graphs = {member for path in serving.modules for member in modules[path].modules()}
    for each in found.values():
        is_near_the_top = each.parent is None or found[each.parent].parent is None
        if is_near_the_top and each.module not in in_graphs and not isinstance(each.module, torch.jit.ScriptModule):
            _YieldPoint(each.module, turns).install()
    return pipeline


class _YieldPoint(ForwardStandIn):
    """Lets a loop around a module that stays in PyTorch be stopped, and lets other requests have their turns."""

    def __init__(self, module: torch.nn.Module, turns: Turns) -> None:
        super().__init__(module)
        self._turns = turns

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._turns.pass_turn()
        return self.original(*args, **kwargs)


class _ModuleLog:
    """Counts the calls of one tuned module, and says once for each reason why PyTorch answers some."""

    def __init__(self, name: str, link: RelayLink, turns: Turns) -> None:
        self._name = name
        self._link = link
        self._turns = turns
        self._logged: set[str] = set()
        self._count("pytorch", 0)  # An alert on a rise needs a series that starts at zero.

    def on_call(self) -> None:
        self._turns.raise_if_stopped()
        self._count("graph", 1)

    def on_fallback(self, reason: str) -> None:
        self._count("graph", -1)
        self._count("pytorch", 1)
        if (kind_of_reason := re.sub(r"[-\d.e]+", "", reason)) not in self._logged:
            self._logged.add(kind_of_reason)
            self._link.log_warning(f"module {self._name!r} runs in PyTorch for calls like this one: {reason}")
        self._turns.pass_turn()

    def on_unfit(self, graph: str, reason: str) -> None:
        instead = "Its calls go to the next proven graph, or else to PyTorch"
        self._link.log_warning(f"graph {graph} of module {self._name!r} is not used: {reason}. {instead}.")

    def _count(self, route: str, amount: int) -> None:
        self._link.tally.add(Metric.MODULE_CALLS, amount, module=self._name, route=route)


def _for_this_machine(
    graphs: Sequence[ServedGraph], device: str, on_unfit: Callable[[str, str], None]
) -> list[ServedGraph]:
    """Leaves out the graphs that cannot run here, and the backups of those that can."""
    kept: dict[int, ServedGraph] = {}
    for place, graph in enumerate(graphs):
        if unfit := [(step.name, reason) for step in graph.steps if (reason := why_unmet(step.needs, device))]:
            on_unfit(*unfit[0])
        elif all(graph.contract != earlier.contract for earlier in kept.values()):
            kept[place] = graph

    def renumbered(link: _Link | None) -> _Link | None:
        return replace(link, graph=list(kept).index(link.graph)) if link and link.graph in kept else None

    return [
        replace(g, joining=renumbered(g.joining), chunking=renumbered(g.chunking), lookahead=renumbered(g.lookahead))
        for g in kept.values()
    ]


def _with_shared_reads(graphs: Sequence[ServedGraph]) -> list[ServedGraph]:
    """Lets the graphs that froze the same values follow each other's names too, so that one check serves them all.

    Where two sets of names lead to the same values, so does their union, and the digest holds for it.
    """
    every = [graph.contract.reads for graph in graphs]

    def widened(own: Reads) -> Reads:
        alike = [reads for reads in every if (reads.digest, reads.homes) == (own.digest, own.homes)]
        return replace(own, names=tuple(sorted({name for reads in alike for name in reads.names})))

    return [replace(graph, contract=replace(graph.contract, reads=widened(graph.contract.reads))) for graph in graphs]


class _ScheduledGraphs:
    """The graphs of one module, as runners whose calls go through `Turns.call`. A graph is named by its index."""

    def __init__(
        self,
        turns: Turns,
        prompts: Prompts,
        module: torch.nn.Module,
        graphs: Sequence[ServedGraph],
        runners: Sequence[Runner],
        lanes: Mapping[int, Lane],
        device: str,
    ) -> None:
        self._turns = turns
        self._prompts = prompts
        self._module = module
        self._graphs = graphs
        self._runners = runners
        self._batchers = {
            index: Batcher(
                runners[index],
                graph.contract,
                *self._rows_of(index),
                joining.lengths,
                joining.numbers,
                lanes.get(index),
                most_row_seconds(module) if device == "cpu" else math.inf,
            )
            for index, graph in enumerate(graphs)
            if (joining := graph.joining) and joining.graph == index
        }

    def make_runners(self, tally: Tally) -> list[Runner]:
        """Returns what the proxy calls for each graph."""
        runners = list(map(self._make_runner, range(len(self._graphs))))
        for index, graph in enumerate(self._graphs):
            if not (graph.chunking and graph.lookahead):
                continue
            step, later = graph.lookahead.graph, graph.chunking.graph
            if self._graphs[later].steps[0].file:  # A Triton model gives the last position's result only.
                ahead = LookaheadRunner(graph.chunking, self._graphs[later].contract, self._runners[later])
                replies = Replies(self._turns, tally, ahead, graph.lookahead.most, self._further_state(step, later))
                runners[index] = replies.around_prompts(runners[index])
                runners[step] = replies.around_steps(runners[step])
        return runners

    def _make_runner(self, index: int) -> Runner:
        """Returns a runner that cuts a long prompt into chunks, and many rows into pieces."""
        graph, (names, max_rows), prepare = self._graphs[index], self._rows_of(index), None
        if joining := graph.joining:
            batcher, state = self._batchers[joining.graph], self._further_state(index, joining.graph)
            prepare = functools.partial(_make_batchable, batcher, joining, joining.graph != index, state)

        def run_unchunked(feed: Tensors, cache_bytes: int = 0) -> Tensors:
            run = functools.partial(self._turns.call, self._runners[index], prepare=prepare, cache_bytes=cache_bytes)
            return _in_pieces(run, names, max_rows, feed) if max_rows else run(feed)

        if (chunking := graph.chunking) is None:
            return run_unchunked
        first, later = ((self._graphs[each].contract, self._runners[each]) for each in (index, chunking.graph))
        chunks = ChunkRunner(chunking, first, later)
        return self._prompts.make_runner(chunks, run_unchunked, self._further_state(index, chunking.graph))

    def _rows_of(self, index: int) -> tuple[list[str], int]:
        """Returns the inputs that a graph reads row by row, and the most rows of one call, or 0 without batches."""
        graph = self._graphs[index]
        own = graph.joining if graph.joining and graph.joining.graph == index else Joining(index)
        names = [name for name in inputs_of(graph.steps) if name not in own.numbers]
        return names, own.max_rows or min(step.max_batch_size for step in graph.steps)

    def _further_state(self, index: int, other: int) -> FrozenState | None:
        """Returns the state to check before another graph takes over a call, unless the proxy has checked just that."""
        reads = self._graphs[other].contract.reads
        return FrozenState(self._module, reads) if reads != self._graphs[index].contract.reads else None


def _make_batchable(
    batcher: Batcher, joining: Joining, is_other_graph: bool, state: FrozenState | None, call: GraphCall
) -> None:
    """Makes a call one that can be batched, if the graph that batches would answer it alone too."""
    if torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream():
        return  # A batch runs in another request's thread, which would not wait for this stream.
    feed = with_masks(call.feed, joining.masks)
    if is_other_graph and (not batcher.takes(feed) or (state and state.has_changed())):
        return
    call.grouping, call.feed, call.key = batcher, feed, batcher.key(feed)


def _in_pieces(run: Runner, names: Sequence[str], max_rows: int, feed: Tensors) -> Tensors:
    if len(feed[names[0]]) <= max_rows:
        return run(feed)
    read: Any = {name: feed[name] for name in names}
    return in_pieces(lambda piece: run(feed | piece), read, max_rows)  # type: ignore[arg-type, return-value]
