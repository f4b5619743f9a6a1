"""Runs the calls of several requests as one call of a graph, padded where the build showed that this is harmless."""

import re
import time
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..graphs.cache_outputs import cache_outputs_of
from ..graphs.finite import is_known, note_as_finite, read_flags
from ..graphs.guard import CHECKS_HOLD, Guard, Runner, Tensors, input_name
from ..graphs.kv_cache import is_in_a_buffer, new_cache
from ..graphs.tensors import as_numpy
from ..specs import Contract, Length, Mask
from .batch_costs import BatchCosts

_Axis = tuple[int, int]
"""The index of a tensor among those of a contract, and one of its axes."""
_EQUALITY = re.compile(r"shape\[(\d+)\]\[(\d+)\] == shape\[(\d+)\]\[(\d+)\]")


def inputs_of(steps: Sequence[Any]) -> list[str]:
    """Returns the names of the inputs that a graph reads, whose steps each have `inputs` and `outputs`."""
    made = {port.name for step in steps for port in step.outputs}
    return list(dict.fromkeys(port.name for step in steps for port in step.inputs if port.name not in made))


def with_masks(feed: Tensors, masks: Sequence[Mask]) -> Tensors:
    """Adds the masks that a call left out because they would be all ones."""

    def ones(mask: Mask) -> torch.Tensor:
        like = feed[mask.like[0]]
        shape = (like.shape[0], like.shape[mask.like[1]] + mask.longer_by)
        return torch.ones(shape, dtype=getattr(torch, mask.dtype), device=like.device)

    return feed | {mask.name: ones(mask) for mask in masks}


class Batcher:
    """Batches calls for one graph, whose rows are independent.

    `names` are the inputs that it reads row by row, and `numbers` those that hold one value for all rows.
    """

    def __init__(
        self,
        runner: Runner,
        contract: Contract,
        names: Sequence[str],
        max_rows: int,
        lengths: Sequence[Length],
        numbers: Sequence[str] = (),
    ) -> None:
        self._numbers = numbers
        self._runner = runner
        self._guard = Guard(contract)
        self._names = names
        self._unread_axes = _unread_axes_tied_to(names, contract)
        self._max_rows = max_rows
        self._lengths = lengths
        self._costs = BatchCosts()
        self._cache_outputs = cache_outputs_of(contract)
        padded = {axis for length in lengths for axis in length.inputs}
        ranks = dict(zip(map(input_name, contract.tensor_names), map(len, contract.ranges), strict=True))
        self._equal_axes = [(n, axis) for n in names for axis in range(1, ranks.get(n, 1)) if (n, axis) not in padded]

    def key(self, feed: Tensors) -> Hashable:
        """Returns what the feeds of one batch have in common."""
        sizes = [feed[name].shape[axis] for name, axis in self._equal_axes]
        for length in self._lengths:
            first, *others = (feed[name].shape[axis] for name, axis in length.inputs)
            masks_on_host = [feed[name] for name in length.masks if feed[name].is_cpu]
            may_pad = first <= length.most and not any(map(has_an_empty_row, masks_on_host))
            sizes += [0 if may_pad else first, *(other - first for other in others)]
        return (*sizes, *(repr(feed[name].item()) for name in self._numbers))

    def choose(self, feeds: Sequence[Tensors]) -> tuple[list[int], bool]:
        """Returns the places of the feeds that are worth running with the first, and whether no more would fit."""
        shapes = list(map(self._rows_and_width, feeds))
        places = next(group for group in self._costs.cheapest_groups(shapes, self._max_rows) if 0 in group)
        return places, sum(shapes[place][0] for place in places) >= self._max_rows

    def observe(self, feeds: Sequence[Tensors], started_at: float) -> None:
        """Notes how long a batch took. Not so with a cache, where reading the weights outweighs any padding."""
        if self._lengths and not self._cache_outputs:
            rows, widths = zip(*map(self._rows_and_width, feeds), strict=True)
            self._costs.observe(sum(rows) * max(widths), time.monotonic() - started_at)

    def takes(self, feed: Tensors) -> bool:
        """Tells whether the graph's contract holds for a feed's sizes.

        An input that the graph never reads is neither joined nor padded, and is taken to have grown with the others.
        """
        if not self._unread_axes:
            return self._guard.takes_feed(feed)
        sizes = [list(shape) for shape in self._guard.sizes_of_feed(feed)]
        for (unread, axis), (read, its_axis) in self._unread_axes.items():
            sizes[unread][axis] = sizes[read][its_axis]
        return self._guard.takes(sizes)

    def run(self, feeds: Sequence[Tensors]) -> list[Tensors] | None:
        """Returns the outputs for each feed, or None if the graph does not take them together."""
        widths = [max(_size_of(length, feed) for feed in feeds) for length in self._lengths]
        parts, start = [], 0
        for feed in feeds:
            gaps = [width - _size_of(length, feed) for length, width in zip(self._lengths, widths, strict=True)]
            parts.append(_Part(slice(start, start + len(feed[self._names[0]])), self._lengths, gaps))
            start = parts[-1].rows.stop
        joined = feeds[0] | {name: _join(name, [feed[name] for feed in feeds], parts) for name in self._names}
        if not self.takes(joined):
            return None
        outputs = self._runner(joined)
        flags = [outputs[CHECKS_HOLD]] if CHECKS_HOLD in outputs else []
        for length in self._lengths:
            # A mask on a GPU is looked at only now, when there is a wait anyway.
            padded = [name for name in length.masks if any(name in part.gaps for part in parts)]
            flags += [_shows_something(joined[name]) for name in padded if not joined[name].is_cpu]
        if not read_flags(flags, outputs.values()):
            return None
        return [{name: self._own_part(name, tensor, part) for name, tensor in outputs.items()} for part in parts]

    def _own_part(self, name: str, tensor: torch.Tensor, part: "_Part") -> torch.Tensor:
        """Returns a tensor of its own, as a request gets alone. A cache stays a view, for the next step to reuse."""
        view = tensor[part.index(name)]
        if name in self._cache_outputs:
            return view
        copy = view.clone(memory_format=torch.contiguous_format)
        if not copy.is_cpu and is_known(tensor):
            note_as_finite(copy)
        return copy

    def _rows_and_width(self, feed: Tensors) -> tuple[int, int]:
        return feed[self._names[0]].shape[0], 1 + sum(_size_of(length, feed) for length in self._lengths)


def _unread_axes_tied_to(names: Sequence[str], contract: Contract) -> dict[_Axis, _Axis]:
    """Maps the axes of the inputs that are not among `names` to axes of those that are, where the two must be equal."""
    equals: dict[_Axis, set[_Axis]] = {}
    for found in filter(None, map(_EQUALITY.fullmatch, contract.conditions)):
        one, other = (int(found[1]), int(found[2])), (int(found[3]), int(found[4]))
        group = equals.get(one, {one}) | equals.get(other, {other})
        equals |= dict.fromkeys(group, group)
    read = {index for index, name in enumerate(contract.tensor_names) if input_name(name) in names}
    unread = set(range(len(contract.tensor_names))) - read
    return {axis: peer for axis in equals if axis[0] in unread for peer in sorted(equals[axis]) if peer[0] in read}


def has_an_empty_row(mask: torch.Tensor) -> bool:
    """Tells whether a mask hides all of a row. Attention may then spread over all positions, the padding included."""
    return not _shows_something(mask).all()


def _shows_something(mask: torch.Tensor) -> torch.Tensor:
    """Returns, for each row of a mask, whether it leaves any position visible."""
    return mask.reshape(len(mask), -1).any(1).bool()


def _size_of(length: Length, feed: Tensors) -> int:
    name, axis = length.inputs[0]
    return feed[name].shape[axis]


class _Part:
    """Where one request's part of a batched tensor is."""

    def __init__(self, rows: slice, lengths: Sequence[Length], gaps: Sequence[int]) -> None:
        self.rows = rows
        self.gaps: dict[str, dict[int, tuple[int, bool]]] = {}
        for length, gap in zip(lengths, gaps, strict=True):
            if gap:
                for name, axis in (*length.inputs, *length.outputs):
                    self.gaps.setdefault(name, {})[axis] = gap, length.is_padded_at_end

    def index(self, name: str) -> tuple[slice, ...]:
        gaps = self.gaps.get(name, {})
        index = [self.rows, *[slice(None)] * max(gaps, default=0)]
        for axis, (gap, is_at_end) in gaps.items():
            index[axis] = slice(-gap) if is_at_end else slice(gap, None)
        return tuple(index)


def _start_of_base(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor | None:
    """Returns the part with this shape of the floats that a tensor is a view of. A cache's buffer has room after it."""
    base = tensor._base
    if base is None or not base.is_floating_point() or base.ndim != len(shape) or len(base) != shape[0]:
        return None
    whole = base[tuple(map(slice, shape))]
    return whole if list(whole.shape) == list(shape) else None


def _join(name: str, tensors: Sequence[torch.Tensor], parts: Sequence[_Part]) -> torch.Tensor:
    shape = [parts[-1].rows.stop, *tensors[0].shape[1:]]
    for axis, (gap, _) in parts[0].gaps.get(name, {}).items():
        shape[axis] += gap
    # A cache that the last step left in one piece. The build showed that floats in the padding do not count.
    if (whole := _start_of_base(tensors[0], shape)) is not None:
        pairs = zip(tensors, parts, strict=True)
        if all(tensor.is_set_to(whole[part.index(name)]) for tensor, part in pairs):
            return whole
    if any(map(is_in_a_buffer, tensors)):  # Or the graph's runner would copy it once more, to get room.
        whole, array = new_cache(shape)
        for tensor, part in zip(tensors, parts, strict=True):
            array[part.index(name)] = as_numpy(tensor)
        return whole
    if not any(name in part.gaps for part in parts):
        return torch.cat(list(tensors))
    whole = tensors[0].new_zeros(shape)
    for tensor, part in zip(tensors, parts, strict=True):
        whole[part.index(name)] = tensor
    return whole
