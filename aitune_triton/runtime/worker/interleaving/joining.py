"""Runs the calls of several requests as one call of a graph, padded where the build showed that this is harmless."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...graphs.guard import CHECKS_HOLD, Guard, Runner, Tensors, input_name
from ...specs import Contract, Length, Mask

# Padded, a group may be this many times its own size. Past that, two calls are quicker than one.
_MOST_PADDING = 3


def with_masks(feed: Tensors, masks: Sequence[Mask]) -> Tensors:
    def ones(mask: Mask) -> torch.Tensor:
        like = feed[mask.like[0]]
        shape = (like.shape[0], like.shape[mask.like[1]] + mask.longer_by)
        return torch.ones(shape, dtype=getattr(torch, mask.dtype), device=like.device)

    return feed | {mask.name: ones(mask) for mask in masks}


class Joiner:
    """For one graph, whose rows are independent. `names` are the inputs that it reads."""

    def __init__(
        self, runner: Runner, contract: Contract, names: Sequence[str], most_rows: int, lengths: Sequence[Length]
    ) -> None:
        self._runner = runner
        self._guard = Guard(contract)
        self._names = names
        self._most_rows = most_rows
        self._lengths = lengths
        padded = {axis for length in lengths for axis in length.inputs}
        ranks = dict(zip(map(input_name, contract.tensor_names), map(len, contract.ranges), strict=True))
        self._equal_axes = [(n, axis) for n in names for axis in range(1, ranks[n]) if (n, axis) not in padded]

    def rows(self, feed: Tensors) -> int:
        return feed[self._names[0]].shape[0]

    def key(self, feed: Tensors) -> Hashable:
        """Feeds with the same key can be joined."""
        sizes = [feed[name].shape[axis] for name, axis in self._equal_axes]
        for length in self._lengths:
            first, *others = (feed[name].shape[axis] for name, axis in length.inputs)
            sizes += [first if first > length.most else 0, *(other - first for other in others)]
        return tuple(sizes)

    def group(self, feeds: Sequence[Tensors]) -> list[int]:
        """The places of those that are worth joining with the first. They have one key."""
        places, rows, own, widest = list[int](), 0, 0, 0
        for place, feed in enumerate(feeds):
            more, width = self.rows(feed), 1 + sum(_size_of(length, feed) for length in self._lengths)
            fits = (rows + more) * max(widest, width) <= _MOST_PADDING * (own + more * width)
            if not places or (fits and rows + more <= self._most_rows):
                places.append(place)
                rows, own, widest = rows + more, own + more * width, max(widest, width)
        return places

    def run(self, feeds: Sequence[Tensors]) -> list[Tensors] | None:
        """The outputs for each feed. None if the graph does not take them together."""
        widths = [max(_size_of(length, feed) for feed in feeds) for length in self._lengths]
        gaps = [[width - _size_of(n, feed) for n, width in zip(self._lengths, widths, strict=True)] for feed in feeds]
        places, start = [], 0
        for feed, own_gaps in zip(feeds, gaps, strict=True):
            places.append(_Place(slice(start, start := start + self.rows(feed)), self._lengths, own_gaps))
        joined = feeds[0] | {name: _join(name, [feed[name] for feed in feeds], places) for name in self._names}
        if not self._takes(joined):
            return None
        outputs = self._runner(joined)
        if CHECKS_HOLD in outputs and not outputs[CHECKS_HOLD].all():
            return None
        return [{name: tensor[place.index(name)] for name, tensor in outputs.items()} for place in places]

    def _takes(self, feed: Tensors) -> bool:
        contract = self._guard.contract
        shapes = [feed[input_name(name)].shape for name in contract.tensor_names]
        pairs = zip(contract.number_names, contract.constants, strict=True)
        numbers = [feed[input_name(name)].item() if constant is None else constant for name, constant in pairs]
        return self._guard.takes([*shapes, numbers])


def _size_of(length: Length, feed: Tensors) -> int:
    name, axis = length.inputs[0]
    return feed[name].shape[axis]


class _Place:
    """Where one request's part of a joined tensor is."""

    def __init__(self, rows: slice, lengths: Sequence[Length], gaps: Sequence[int]) -> None:
        self.rows = rows
        self.gaps: dict[str, dict[int, tuple[int, bool]]] = {}
        for length, gap in zip(lengths, gaps, strict=True):
            for name, axis in (*length.inputs, *length.outputs) if gap else ():
                self.gaps.setdefault(name, {})[axis] = gap, length.is_padded_at_end

    def index(self, name: str) -> tuple[slice, ...]:
        gaps = self.gaps.get(name, {})
        index = [self.rows, *[slice(None)] * max(gaps, default=0)]
        for axis, (gap, is_at_end) in gaps.items():
            index[axis] = slice(-gap) if is_at_end else slice(gap, None)
        return tuple(index)


def _join(name: str, parts: Sequence[torch.Tensor], places: Sequence[_Place]) -> torch.Tensor:
    shape = [places[-1].rows.stop, *parts[0].shape[1:]]
    for axis, (gap, _) in places[0].gaps.get(name, {}).items():
        shape[axis] += gap
    whole = parts[0]._base
    # A cache that the last step left in one piece. The build showed that floats in the padding do not count.
    if whole is not None and whole.is_floating_point() and list(whole.shape) == shape:
        pairs = zip(parts, places, strict=True)
        if all(part._base is whole and part.is_set_to(whole[place.index(name)]) for part, place in pairs):
            return whole
    whole = parts[0].new_zeros(shape)
    for part, place in zip(parts, places, strict=True):
        whole[place.index(name)] = part
    return whole


@dataclass(eq=False)
class Call:
    """One request's call of a graph, on its way through the scheduler."""

    alone: Callable[[], Tensors]
    joiner: Joiner | None
    feed: Tensors
    """For the joiner's graph."""
    order: int = 0
    key: Any = None
    is_started: bool = False
    outcome: Tensors | BaseException | None = None

    @property
    def is_done(self) -> bool:
        return self.outcome is not None


def run_calls(calls: Sequence[Call]) -> list[Tensors | BaseException]:
    """If they fail together, each shows alone whether it was the cause."""
    joiner = calls[0].joiner
    together = _outcome(lambda: joiner.run([call.feed for call in calls])) if joiner and len(calls) > 1 else None
    return together if isinstance(together, list) else [_outcome(call.alone) for call in calls]


def _outcome(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except Exception as error:  # It is raised in the thread that made the call.
        return error
