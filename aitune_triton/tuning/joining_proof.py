"""Shows which calls of different requests a module's graphs can take as one, and which lengths may be padded."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..backends.precisions import tolerance_for
from ..backends.target import Target
from ..checks.comparison import compare
from ..errors import AttemptFailedError
from ..records.capture import RecordedCall
from ..records.tuning import TunedGraph, TunedModule
from ..runtime.dispatch.guard import Guard, Runner, Tensors, graph_inputs, input_name
from ..runtime.serving.interleaving.joining import Joiner, with_masks
from ..runtime.specs import Joining, Length, Mask, TensorAxis
from .exported_graph import ExportedGraph
from .replay import as_array, open_file
from .sizes import Family, families, varying_axes

_GAPS = (1, 6)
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
    joinings = [_through_a_twin(graph, graphs, own) or joining for graph, joining in zip(graphs, own, strict=True)]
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
        axes = tuple(map(self.axis_name, family.offsets))
        outputs: set[tuple[TensorAxis, ...]] = set()
        for call, gap in self._trials(family):
            feed = self.feed(call)
            padded = dict(feed)
            for name, axis in axes:
                padded[name] = _pad(padded[name], axis, gap, at_end)
            if not self.joiner(()).takes(padded):
                continue
            try:
                expected, actual = self.run(feed), self.run(padded)
            except AttemptFailedError:
                return None
            longer = tuple(
                (name, axis)
                for name, tensor in expected.items()
                for axis, size in enumerate(tensor.shape)
                if actual[name].shape[axis] == size + gap
            )
            for name, axis in longer:
                actual[name] = actual[name].narrow(axis, 0 if at_end else gap, expected[name].shape[axis])
            if not self._agree(expected, actual):
                return None
            outputs.add(longer)
            most = padded[axes[0][0]].shape[axes[0][1]]
        return Length(axes, outputs.pop(), at_end, most) if len(outputs) == 1 else None

    def _trials(self, family: Family) -> Iterator[tuple[RecordedCall, int]]:
        """Each with the amount of padding; the one that ends up longest comes last."""
        place, axis = family.leader
        usual = [call for call in self.calls if not call.is_beyond] or self.calls
        ends = [extreme(usual, key=lambda call: call.shapes[place][axis]) for extreme in (min, max)]
        trials = [*zip(ends, _GAPS, strict=True), (usual[0], family.high - usual[0].shapes[place][axis])]
        yield from sorted((t for t in trials if t[1]), key=lambda trial: trial[0].shapes[place][axis] + trial[1])

    def _agree(self, expected: Tensors, actual: Tensors) -> bool:
        arrays = [{name: as_array(t[name]) for name in expected if name in t} for t in (expected, actual)]
        return compare(arrays[0], arrays[1], tolerance_for([self.precision]), inner=True).problem is None


def _pad(tensor: torch.Tensor, axis: int, gap: int, at_end: bool) -> torch.Tensor:
    shape = (*tensor.shape[:axis], gap, *tensor.shape[axis + 1 :])
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(gap)) * _NOISE * tensor.is_floating_point()
    parts = [noise.to(tensor), tensor]
    return torch.cat(parts[::-1] if at_end else parts, axis)


def _through_a_twin(graph: _Graph, graphs: Sequence[_Graph], own: Sequence[Joining | None]) -> Joining | None:
    """Libraries leave out a mask that is all ones, and only the graph that takes it can be padded."""
    for twin, joining in zip(graphs, own, strict=True):
        masks = _masks_to_add(graph, twin) if joining and joining.lengths and graph.calls else ()
        if joining and masks and graph.agrees_when_joined(twin.joiner(joining.lengths), masks):
            return replace(joining, masks=masks)
    return None


def _masks_to_add(graph: _Graph, twin: _Graph) -> tuple[Mask, ...]:
    """Nothing, unless the twin's calls are this graph's with more inputs, each as long as one of the others."""
    mine, theirs = graph.tuned.contract, twin.tuned.contract
    limits = [{(c.tensor_names[index], limit) for index, limit in c.index_limits} for c in (mine, theirs)]
    numbers = [(c.number_names, c.constants) for c in (mine, theirs)]
    if not set(mine.tensor_names) < set(theirs.tensor_names) or numbers[0] != numbers[1] or limits[1] - limits[0]:
        return ()
    example, masks = twin.calls[0], []
    for place, (name, tensor) in enumerate(zip(theirs.tensor_names, example.tensors(), strict=True)):
        if name in mine.tensor_names:
            continue
        peers = itertools.chain.from_iterable(f.offsets for f in twin.moving_lengths() if (place, 1) in f.offsets)
        like = next((axis for axis in peers if theirs.tensor_names[axis[0]] in mine.tensor_names), None)
        if like is None or tensor.ndim != 2 or tensor.is_floating_point():
            return ()
        longer_by = tensor.shape[1] - example.shapes[like[0]][like[1]]
        masks.append(Mask(input_name(name), str(tensor.dtype).removeprefix("torch."), twin.axis_name(like), longer_by))
    return tuple(masks)
