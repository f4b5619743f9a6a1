"""Pads and joins the feeds of several calls, and takes the batch's outputs apart again."""

from collections.abc import Collection, Iterator, Sequence

import torch

from ..graphs.finite import is_known, note_as_finite
from ..graphs.kv_cache import Layers, Stack, copy_layers, names_by_buffer, new_stack, stack_of
from ..graphs.tensors import Tensors
from ..specs import Length

_Index = tuple[slice, ...]
_ALL = slice(None)


def size_of(length: Length, feed: Tensors) -> int:
    name, axis = length.inputs[0]
    return feed[name].shape[axis]


class BatchLayout:
    """Where each call's part of a batch is. `names` are the inputs that have rows."""

    def __init__(self, feeds: Sequence[Tensors], names: Sequence[str], lengths: Sequence[Length]) -> None:
        self._feeds = feeds
        self._names = names
        self._lengths = lengths
        self._rows: list[slice] = []
        for feed in feeds:
            start = self._rows[-1].stop if self._rows else 0
            self._rows.append(slice(start, start + len(feed[names[0]])))
        self._gaps: list[list[int]] = []
        """For each length, the padding of each call."""
        self._padded_axes: dict[str, dict[int, int]] = {}
        """By a tensor's name and axis, the place of the length by which it is padded."""
        for place, length in enumerate(lengths):
            sizes = [size_of(length, feed) for feed in feeds]
            self._gaps.append([max(sizes) - size for size in sizes])
            for name, axis in (*length.inputs, *length.outputs) if any(self._gaps[-1]) else ():
                self._padded_axes.setdefault(name, {})[axis] = place

    def is_padded(self, name: str) -> bool:
        return name in self._padded_axes

    def join(self) -> Tensors:
        """Returns the batch's inputs that have rows."""
        joined: Tensors = {}
        # If any call's cache is in a buffer, so is the batch's. The graph's runner would otherwise copy it again.
        for feed in self._feeds:
            for names in self._stacks_among(feed, self._names):
                joined.update(zip(names, self._join_layers(names).layers(), strict=True))
            if joined:
                break
        return joined | {name: self._join(name) for name in self._names if name not in joined}

    def split(self, outputs: Tensors, cache_outputs: Collection[str]) -> list[Tensors]:
        """Returns tensors of its own for each call, as it gets alone. A cache stays a view, for the next step."""
        parts: list[Tensors] = [{} for _ in self._feeds]
        for names in self._stacks_among(outputs, [name for name in outputs if name in cache_outputs]):
            if (stack := stack_of([outputs[name] for name in names])) is not None:
                for part, index in zip(parts, self._indices(names[0]), strict=True):
                    part.update(zip(names, stack.part(*index).layers(), strict=True))
        for name in [name for name in outputs if name not in parts[0]]:
            for part, index in zip(parts, self._indices(name), strict=True):
                part[name] = outputs[name][index] if name in cache_outputs else _copy_of_part(outputs[name], index)
        return parts

    def _stacks_among(self, tensors: Tensors, names: Sequence[str]) -> Iterator[list[str]]:
        """Yields the names of tensors that lie in one buffer, and are padded alike."""
        for group in names_by_buffer(tensors, names):
            shape, axes = tensors[group[0]].shape, self._padded_axes.get(group[0])
            if all(tensors[name].shape == shape and self._padded_axes.get(name) == axes for name in group):
                yield group

    def _indices(self, name: str) -> list[_Index]:
        """Returns where each call's part of one tensor is."""
        axes, indices = self._padded_axes.get(name, {}), []
        for call, rows in enumerate(self._rows):
            index = [rows, *[_ALL] * max(axes, default=0)]
            for axis, place in axes.items():
                if gap := self._gaps[place][call]:
                    index[axis] = slice(-gap) if self._lengths[place].is_padded_at_end else slice(gap, None)
            indices.append(tuple(index))
        return indices

    def _shape(self, name: str) -> list[int]:
        shape = [self._rows[-1].stop, *self._feeds[0][name].shape[1:]]
        for axis, place in self._padded_axes.get(name, {}).items():
            shape[axis] += self._gaps[place][0]
        return shape

    def _join(self, name: str) -> torch.Tensor:
        tensors, shape, indices = [feed[name] for feed in self._feeds], self._shape(name), self._indices(name)
        if (whole := _whole_of(tensors, shape, indices)) is not None:
            return whole
        if not self.is_padded(name):
            return torch.cat(tensors)
        whole = tensors[0].new_zeros(shape)
        for tensor, index in zip(tensors, indices, strict=True):
            whole[index] = tensor
        return whole

    def _join_layers(self, names: Sequence[str]) -> Stack:
        """Joins several tensors of a cache, with no copy if the last step left them in one piece."""
        calls: list[Layers] = [[feed[name] for name in names] for feed in self._feeds]
        shape, indices = self._shape(names[0]), self._indices(names[0])
        stacks = list(filter(None, map(stack_of, calls)))
        if len(stacks) == len(calls):
            whole = stacks[0].whole_buffer().part(*map(slice, shape))
            pairs = zip(stacks, indices, strict=True)
            if list(whole.array.shape[1:]) == shape and all(own.is_same_as(whole.part(*at)) for own, at in pairs):
                return whole
        whole = new_stack([len(names), *shape])
        for layers, index in zip(calls, indices, strict=True):
            copy_layers(layers, whole.part(*index).array)
        return whole


def _whole_of(parts: Sequence[torch.Tensor], shape: list[int], indices: Sequence[_Index]) -> torch.Tensor | None:
    """Returns the tensor of floats that these were cut from, such as a cache that the last step left in one piece.

    The build showed that floats in the padding do not count.
    """
    base = parts[0]._base
    if base is None or not base.is_floating_point() or base.ndim != len(shape):
        return None
    whole = base[tuple(map(slice, shape))]
    if list(whole.shape) != shape:
        return None
    return whole if all(part.is_set_to(whole[index]) for part, index in zip(parts, indices, strict=True)) else None


def _copy_of_part(tensor: torch.Tensor, index: _Index) -> torch.Tensor:
    copy = tensor[index].clone(memory_format=torch.contiguous_format)
    if not copy.is_cpu and is_known(tensor):
        note_as_finite(copy)
    return copy
