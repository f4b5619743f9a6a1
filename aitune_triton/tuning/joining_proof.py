"""Shows which calls of different requests a module's graphs can take as one, and which lengths may be padded."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..backends.precisions import tolerance_for
from ..backends.target import Target
from ..checks.comparison import Difference, compare
from ..checks.row_independence import why_rows_depend
from ..errors import AttemptFailedError
from ..records.capture import RecordedCall
from ..records.tuning import TunedGraph, TunedModule
from ..runtime.graphs.guard import Guard, Runner, Tensors, chain, graph_inputs, input_name
from ..runtime.specs import Contract, Joining, Length, Mask, TensorAxis
from ..runtime.values.wire import Arrays
from ..runtime.worker.batching import Batcher, inputs_of, with_masks
from .exported_graph import ExportedGraph
from .padding_proof import PaddingProof
from .replay import as_array, open_file
from .sizes import Family, families, varying_axes


def with_joinings(tuned: TunedModule, exported: Sequence[ExportedGraph], target: Target) -> TunedModule:
    """Adds to each graph how its calls are batched with those of other requests, and notes those that are not."""
    graphs = [
        _Graph(
            graph, source, chain([open_file(file, target) for file in graph.files]), tuned.precision, tuned.mixes_rows
        )
        for graph, source in zip(tuned.graphs, exported, strict=True)
    ]
    looping = [any(call.weight > 1 for call in graph.calls) for graph in exported]
    own = [graph.own_joining(place) for place, graph in enumerate(graphs)]
    pairs = list(zip(graphs, own, strict=True))
    joinings = [_through_a_twin(graph, joining, pairs) for graph, joining in pairs]
    # Of a loop, the first step is a small part.
    counted = [place for place, loops in enumerate(looping) if loops or not any(looping)]
    reasons = filter(None, (graphs[place].why_not_batched(joinings[place]) for place in counted))
    return replace(
        tuned,
        graphs=tuple(replace(graph, joining=joining) for graph, joining in zip(tuned.graphs, joinings, strict=True)),
        runs_in_a_loop=any(looping),
        why_not_joined=tuple(dict.fromkeys(reasons)),
    )


@dataclass(frozen=True)
class _Graph:
    """A compiled graph with its recorded calls."""

    tuned: TunedGraph
    exported: ExportedGraph
    run: Runner
    precision: str
    mixes_rows: bool

    @functools.cached_property
    def numbers(self) -> tuple[str, ...]:
        """The inputs that hold one number for all rows."""
        ports = {port.name: port for file in self.tuned.files for port in file.inputs}
        has_rows = {
            input_name(name)
            for name, axes in zip(self.tuned.contract.tensor_names, self.tuned.contract.ranges, strict=True)
            if axes
        }
        return tuple(name for name in inputs_of(self.tuned.files) if ports[name].shape == (1,) and name not in has_rows)

    @property
    def input_names(self) -> list[str]:
        """The inputs that it reads row by row."""
        return [name for name in inputs_of(self.tuned.files) if name not in self.numbers]

    @functools.cached_property
    def calls(self) -> list[RecordedCall]:
        """Those that it takes, the smallest first."""
        takes = Guard(self.tuned.contract).takes
        taken = [call for call in self.exported.calls if call.is_wanted and takes(call.sizes)]
        return sorted(taken, key=lambda call: (call.held_rows, call.elements))

    def feed(self, call: RecordedCall) -> Tensors:
        return graph_inputs(self.tuned.contract, call.tensors(), call.numbers)

    @functools.cached_property
    def max_rows(self) -> int:
        """The most rows of a batch, or 0 if its calls cannot be batched."""
        if not self.numbers:
            return min(file.max_batch_size for file in self.tuned.files)
        ports = [port for file in self.tuned.files for port in (*file.inputs, *file.outputs)]
        has_batch_axes = all(port.shape[:1] == (-1,) or port.name in self.numbers for port in ports)
        if self.mixes_rows or self.exported.why_not_merged or not (has_batch_axes and self.calls):
            return 0
        feeds = list(map(self.feed, self.calls))
        rows = [{len(feed[name]) for name in self.input_names} for feed in feeds]
        if any(len(counts) != 1 for counts in rows):
            return 0
        most = max(map(max, rows))
        return most if self._has_independent_rows(feeds[:3], most) else 0

    def _has_independent_rows(self, feeds: Sequence[Tensors], max_rows: int) -> bool:
        def answer(arrays: Arrays) -> Arrays:
            feed = {
                name: torch.from_numpy(np.atleast_1d(a).copy()).to(feeds[0][name].dtype) for name, a in arrays.items()
            }
            return {name: as_array(tensor) for name, tensor in self.run(feed).items()}

        requests = [
            {name: as_array(feed[name]) for name in self.input_names}
            | {name: as_array(feed[name]).reshape(()) for name in self.numbers}
            for feed in feeds
        ]
        return why_rows_depend(answer, requests, max_rows, self._compare) is None

    def batcher(self, lengths: Sequence[Length]) -> Batcher:
        return Batcher(self.run, self.tuned.contract, self.input_names, self.max_rows, lengths, self.numbers)

    def axis_name(self, axis: tuple[int, int]) -> TensorAxis:
        return input_name(self.tuned.contract.tensor_names[axis[0]]), axis[1]

    def moving_lengths(self) -> list[Family]:
        shapes = [call.shapes for call in self.calls]
        read = [a for a in varying_axes(shapes) if a[1] and self.axis_name(a)[0] in self.input_names]
        return families(read, shapes)

    def own_joining(self, place: int) -> Joining | None:
        if not self.max_rows or not self.calls:
            return None
        lengths = tuple(filter(None, map(self._paddable, self.moving_lengths())))
        if lengths and not self.agrees_when_batched(self.batcher(lengths), ()):
            lengths = ()
        return Joining(place, lengths, numbers=self.numbers, max_rows=self.max_rows if self.numbers else 0)

    def why_not_batched(self, joining: Joining | None) -> str | None:
        if joining is None:
            return self.tuned.files[0].why_not_merged
        padded = {axis for length in joining.lengths for axis in length.inputs}
        for family in self.moving_lengths():
            if (leader := self.axis_name(family.leader)) not in padded:
                name = self.tuned.contract.tensor_names[family.leader[0]]
                return f"padding axis {leader[1]} of {name!r} was not shown to be harmless, so only equal sizes are"
        if joining.numbers:
            return f"only those with the same {joining.numbers[0].removeprefix(input_name(''))!r} are"
        return None

    def agrees_when_batched(self, batcher: Batcher, masks: Sequence[Mask]) -> bool:
        """Batches the smallest recorded call as the server would: with itself, unlike ones and the largest."""
        fewest_rows = [call for call in self.calls if call.held_rows == self.calls[0].held_rows]
        usual = list({call.shapes: call for call in self.calls if not call.is_beyond}.values())
        if not usual:
            return False
        first, compared = self.feed(usual[0]), 0
        try:
            expected = self.run(first)
            for other in map(self.feed, [*usual[:: max(1, len(usual) // 3)], fewest_rows[-1]]):
                pair = [with_masks(feed, masks) for feed in (first, other)]
                parts = batcher.run(pair) if batcher.key(pair[0]) == batcher.key(pair[1]) else None
                if parts and not (self._agree(expected, parts[0]) and self._agree(self.run(other), parts[1])):
                    return False
                compared += parts is not None
        except AttemptFailedError:
            return False
        return compared > 0

    def _paddable(self, family: Family) -> Length | None:
        axes = tuple(map(self.axis_name, family.offsets))
        usual = [call for call in self.calls if not call.is_beyond] or self.calls
        feeds = list(map(self.feed, usual))
        proof = PaddingProof(self.run, self.batcher(()).takes, self._agree, self.input_names, axes, feeds)
        return proof.length(at_end=False, longest=family.high) or proof.length(at_end=True, longest=family.high)

    def _agree(self, expected: Tensors, actual: Tensors) -> bool:
        arrays = [{name: as_array(t[name]) for name in expected if name in t} for t in (expected, actual)]
        return self._compare(*arrays).problem is None

    def _compare(self, expected: Arrays, actual: Arrays) -> Difference:
        return compare(expected, actual, tolerance_for([self.precision]), inner=True)


def _through_a_twin(
    graph: _Graph, own: Joining | None, twins: Sequence[tuple[_Graph, Joining | None]]
) -> Joining | None:
    """Batches a graph's calls through its masked counterpart, where that allows more.

    Libraries leave out a mask that is all ones, and only the graph that takes it can be padded.
    """
    joining_twins = [(twin, joining) for twin, joining in twins if joining and graph.calls]
    for twin, joining in sorted(joining_twins, key=lambda pair: -len(pair[1].lengths)):
        is_better = own is None or len(joining.lengths) > len(own.lengths)
        masks = _masks_to_add(graph, twin) if is_better else None
        if masks is not None and graph.agrees_when_batched(twin.batcher(joining.lengths), masks):
            return replace(joining, masks=masks)
    return own


def _masks_to_add(graph: _Graph, twin: _Graph) -> tuple[Mask, ...] | None:
    """Returns the masks that turn this graph's calls into the twin's, or None if they differ in more."""
    mine, theirs = graph.tuned.contract, twin.tuned.contract
    limits = [{(c.tensor_names[index], limit) for index, limit in c.index_limits} for c in (mine, theirs)]
    numbers = [(c.number_names, c.constants) for c in (mine, theirs)]
    if graph.exported.group.enter_state != twin.exported.group.enter_state:
        return None
    if numbers[0] != numbers[1] or limits[1] - limits[0] or not _have_the_same_constants(mine, theirs):
        return None
    example, masks = twin.calls[0], []
    for place, (name, tensor) in enumerate(zip(theirs.tensor_names, example.tensors(), strict=True)):
        if name in mine.tensor_names:
            continue
        peers = itertools.chain.from_iterable(f.offsets for f in twin.moving_lengths() if (place, 1) in f.offsets)
        like = next((axis for axis in peers if theirs.tensor_names[axis[0]] in mine.tensor_names), None)
        if like is None or tensor.ndim != 2 or tensor.is_floating_point():
            return None
        longer_by = tensor.shape[1] - example.shapes[like[0]][like[1]]
        masks.append(Mask(input_name(name), str(tensor.dtype).removeprefix("torch."), twin.axis_name(like), longer_by))
    return tuple(masks)


def _have_the_same_constants(mine: Contract, theirs: Contract) -> bool:
    """Tells whether the two differ only by arguments that are tensors, which the second has and the first has not."""
    own, other = dict(mine.signature[0]), dict(theirs.signature[0])
    is_part = own.keys() <= other.keys() and other.keys() - own.keys() <= set(theirs.tensor_names)
    return is_part and all(_without_places(node) == _without_places(other[name]) for name, node in own.items())


def _without_places(node: Any) -> Any:
    """Drops the numbers of the tensors from a signature, as one more tensor moves those after it."""
    if not isinstance(node, tuple):
        return node
    return ("tensor",) if node[:1] == ("tensor",) else tuple(map(_without_places, node))
