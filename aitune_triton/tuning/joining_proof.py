"""Shows which calls of different requests a module's graphs can take as one, and which lengths may be padded."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..backends.precisions import tolerance_for
from ..backends.target import Target
from ..checks.comparison import compare
from ..errors import AttemptFailedError
from ..records.capture import RecordedCall
from ..records.tuning import TunedGraph, TunedModule
from ..runtime.graphs.guard import Guard, Runner, Tensors, graph_inputs, input_name
from ..runtime.specs import Contract, Joining, Length, Mask, TensorAxis
from ..runtime.worker.interleaving.joining import Joiner, with_masks
from .exported_graph import ExportedGraph
from .replay import as_array, open_file
from .sizes import Family, families, varying_axes

_GAPS = (1, 6)
_LONGEST_CACHE = 2048
_NOISE = 10
"""The scale of the floats that stand in the padding during a proof, so that any leak shows."""


def with_joinings(tuned: TunedModule, exported: Sequence[ExportedGraph], target: Target) -> TunedModule:
    """Only for a module that a request calls again and again."""
    looping = [any(call.weight > 1 for call in graph.calls) for graph in exported]
    if not any(looping) or any(len(graph.files) > 1 for graph in tuned.graphs):
        return tuned
    graphs = [
        _Graph(graph, source, open_file(graph.files[0], target), tuned.precision)
        for graph, source in zip(tuned.graphs, exported, strict=True)
    ]
    own = [graph.own_joining(place) for place, graph in enumerate(graphs)]
    pairs = list(zip(graphs, own, strict=True))
    joinings = [_through_a_twin(graph, joining, pairs) for graph, joining in pairs]
    reasons = [
        reason
        for graph, joining, loops in zip(graphs, joinings, looping, strict=True)
        if loops and (reason := graph.tuned.files[0].why_not_merged if joining is None else graph.why_rigid(joining))
    ]
    return replace(
        tuned,
        graphs=tuple(replace(graph, joining=joining) for graph, joining in zip(tuned.graphs, joinings, strict=True)),
        runs_in_a_loop=True,
        why_not_joined=tuple(dict.fromkeys(reasons)),
    )


@dataclass(frozen=True)
class _Graph:
    """A compiled graph with its recorded calls."""

    tuned: TunedGraph
    exported: ExportedGraph
    run: Runner
    precision: str

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.tuned.files[0].inputs]

    @functools.cached_property
    def calls(self) -> list[RecordedCall]:
        """Those that it takes, the smallest first."""
        takes = Guard(self.tuned.contract).takes
        taken = [call for call in self.exported.calls if call.is_wanted and takes(call.sizes)]
        return sorted(taken, key=lambda call: (call.entry_rows, call.elements))

    def feed(self, call: RecordedCall) -> Tensors:
        return graph_inputs(self.tuned.contract, call.tensors(), call.numbers)

    def joiner(self, lengths: Sequence[Length]) -> Joiner:
        return Joiner(self.run, self.tuned.contract, self.input_names, self.tuned.files[0].max_batch_size, lengths)

    def axis_name(self, axis: tuple[int, int]) -> TensorAxis:
        return input_name(self.tuned.contract.tensor_names[axis[0]]), axis[1]

    def moving_lengths(self) -> list[Family]:
        shapes = [call.shapes for call in self.calls]
        read = [a for a in varying_axes(shapes) if a[1] and self.axis_name(a)[0] in self.input_names]
        return families(read, shapes)

    def own_joining(self, place: int) -> Joining | None:
        if not self.tuned.files[0].max_batch_size or not self.calls:
            return None
        tried = ((self._padded(family, at_end) for at_end in (False, True)) for family in self.moving_lengths())
        lengths = tuple(filter(None, (next(filter(None, ways), None) for ways in tried)))
        return Joining(place, lengths if self.agrees_when_joined(self.joiner(lengths), ()) else ())

    def why_rigid(self, joining: Joining) -> str | None:
        padded = {axis for length in joining.lengths for axis in length.inputs}
        for family in self.moving_lengths():
            if (leader := self.axis_name(family.leader)) not in padded:
                name = self.tuned.contract.tensor_names[family.leader[0]]
                return f"padding axis {leader[1]} of {name!r} was not shown to be harmless, so only equal sizes join"
        return None

    def agrees_when_joined(self, joiner: Joiner, masks: Sequence[Mask]) -> bool:
        """Real calls of different sizes, joined as the server would."""
        calls = list({call.shapes: call for call in self.calls if not call.is_beyond}.values())
        feeds = [self.feed(call) for call in (*calls[:1], *calls[:1], *calls[1 :: max(1, len(calls) // 4)])]
        try:
            full = [with_masks(feed, masks) for feed in feeds]
            alike = [place for place, feed in enumerate(full) if joiner.key(feed) == joiner.key(full[0])]
            places = [alike[n] for n in joiner.group([full[place] for place in alike])]
            parts = joiner.run([full[place] for place in places]) if len(places) > 1 else None
            return parts is not None and all(map(self._agree, (self.run(feeds[n]) for n in places), parts))
        except AttemptFailedError:
            return False

    def _padded(self, family: Family, at_end: bool) -> Length | None:
        axes, (place, axis) = tuple(map(self.axis_name, family.offsets)), family.leader
        usual = [call for call in self.calls if not call.is_beyond] or self.calls
        shortest, longest = (extreme(usual, key=lambda call: call.shapes[place][axis]) for extreme in (min, max))
        trials = [(call, call.shapes[place][axis] + gap) for call, gap in zip((shortest, longest), _GAPS, strict=True)]
        trials += [(shortest, family.high)] if family.high > trials[-1][1] else []
        found = None
        for call, size in trials:
            if self._takes(call, family, size):
                outputs = self._longer_outputs(call, axes, size, at_end)
                if outputs is None or (found and outputs != found.outputs):
                    return None
                found = Length(axes, outputs, at_end, size)
        # A cache outgrows the probes, and a long one is quick to try. The model's own limit may be in the way.
        is_cache = any(self.feed(shortest)[name].is_floating_point() and axis > 1 for name, axis in axes)
        if found and is_cache and found.most < _LONGEST_CACHE and self._takes(shortest, family, _LONGEST_CACHE):
            is_same = self._longer_outputs(shortest, axes, _LONGEST_CACHE, at_end) == found.outputs
            return replace(found, most=_LONGEST_CACHE) if is_same else found
        return found

    def _takes(self, call: RecordedCall, family: Family, size: int) -> bool:
        return Guard(self.tuned.contract).takes([*family.at(size, call.shapes), call.numbers])

    def _longer_outputs(
        self, call: RecordedCall, axes: Sequence[TensorAxis], size: int, at_end: bool
    ) -> tuple[TensorAxis, ...] | None:
        """Those that grow with the padding. None if it changes more than that."""
        feed = self.feed(call)
        padded, gap = dict(feed), size - feed[axes[0][0]].shape[axes[0][1]]
        for name, axis in axes:
            padded[name] = _pad(padded[name], axis, gap, at_end)
        try:
            expected, actual = self.run(feed), self.run(padded)
        except AttemptFailedError:
            return None
        sizes = ((name, axis, own) for name, tensor in expected.items() for axis, own in enumerate(tensor.shape))
        longer = tuple((name, axis) for name, axis, own in sizes if actual[name].shape[axis] == own + gap)
        for name, axis in longer:
            actual[name] = actual[name].narrow(axis, 0 if at_end else gap, expected[name].shape[axis])
        return longer if self._agree(expected, actual) else None

    def _agree(self, expected: Tensors, actual: Tensors) -> bool:
        arrays = [{name: as_array(t[name]) for name in expected if name in t} for t in (expected, actual)]
        return compare(arrays[0], arrays[1], tolerance_for([self.precision]), inner=True).problem is None


def _pad(tensor: torch.Tensor, axis: int, gap: int, at_end: bool) -> torch.Tensor:
    shape = (*tensor.shape[:axis], gap, *tensor.shape[axis + 1 :])
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(gap)) * _NOISE * tensor.is_floating_point()
    parts = [noise.to(tensor), tensor]
    return torch.cat(parts[::-1] if at_end else parts, axis)


def _through_a_twin(
    graph: _Graph, own: Joining | None, twins: Sequence[tuple[_Graph, Joining | None]]
) -> Joining | None:
    """Libraries leave out a mask that is all ones, and only the graph that takes it can be padded."""
    joining_twins = [(twin, joining) for twin, joining in twins if joining and graph.calls]
    for twin, joining in sorted(joining_twins, key=lambda pair: -len(pair[1].lengths)):
        is_better = own is None or len(joining.lengths) > len(own.lengths)
        masks = _masks_to_add(graph, twin) if is_better else None
        if masks is not None and graph.agrees_when_joined(twin.joiner(joining.lengths), masks):
            return replace(joining, masks=masks)
    return own


def _masks_to_add(graph: _Graph, twin: _Graph) -> tuple[Mask, ...] | None:
    """None, unless the twin's calls are this graph's but for more inputs, each as long as one of the others."""
    mine, theirs = graph.tuned.contract, twin.tuned.contract
    limits = [{(c.tensor_names[index], limit) for index, limit in c.index_limits} for c in (mine, theirs)]
    numbers = [(c.number_names, c.constants) for c in (mine, theirs)]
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
    """Whether the two differ only by arguments that are tensors, which the second has and the first has not."""
    own, other = dict(mine.signature[0]), dict(theirs.signature[0])
    is_part = own.keys() <= other.keys() and other.keys() - own.keys() <= set(theirs.tensor_names)
    return is_part and all(_without_places(node) == _without_places(other[name]) for name, node in own.items())


def _without_places(node: Any) -> Any:
    """One more tensor moves those after it."""
    if not isinstance(node, tuple):
        return node
    return ("tensor",) if node[:1] == ("tensor",) else tuple(map(_without_places, node))
