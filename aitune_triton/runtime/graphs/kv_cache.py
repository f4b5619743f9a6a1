"""Keeps a KV cache in buffers with room to spare, so that a step writes only its new entries.

The tensors of a cache that have one shape share a buffer, as a *stack* along its first axis. A step thus handles them
all at once, and a buffer is large enough for huge pages, which are five times as quick to get.

The model's code gets views of the filled part. Only the latest views of a buffer can be appended to. Any other tensors,
such as a cropped cache or reordered beams, are copied into a new buffer, so no view that was handed out ever changes.
The positions are always the last axis but one.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..specs import CACHE_RETURNED, CACHE_ROOM, RESULTS_FROM
from ..values.wire import Array, Arrays
from .finite import note_as_finite, note_of
from .tensors import Tensors, as_numpy

_MIN_ROOM = 32
_ROOM_SHARE = 16
"""A step also multiplies by the room, so that is kept to a small share. A full buffer is copied into a larger one."""

_NONE = np.zeros(1, np.int64)
_claiming = threading.Lock()

Layers = Sequence[torch.Tensor]
"""Tensors of one cache that have the same shape."""


@dataclass
class _Buffer:
    """The memory of a stack. Writing through `array` does not count as a change of its tensors."""

    array: Array
    filled: int


class CacheAppender:
    """Runs a graph that can return only what it appends. `outputs` names, for each cache input, its longer output.

    The inputs have passed the guard, so they are taken to be finite.
    """

    def __init__(self, outputs: Mapping[str, str], input_names: Sequence[str], may_look_ahead: bool = False) -> None:
        self._outputs = outputs
        self._may_look_ahead = may_look_ahead
        self._other_inputs = [name for name in input_names if name not in outputs]

    def run(self, graph: Callable[[Arrays], Arrays], feed: Tensors) -> Tensors:
        groups = names_by_shape(feed, self._outputs)
        olds = [[feed[name] for name in names] for names in groups]
        buffers = list(map(_buffer_of, olds))
        rooms = {buffer and buffer.array.shape[-2] - buffer.filled for buffer in buffers}
        room = rooms.pop() if len(rooms) == 1 else None
        arrays = {name: as_numpy(feed[name]) for name in self._other_inputs}
        for names, old, buffer in zip(groups, olds, buffers, strict=True):
            arrays.update(zip(names, buffer.array if buffer and room else map(as_numpy, old), strict=True))
        arrays |= {CACHE_ROOM: np.array([room or 0]), CACHE_RETURNED: _NONE}
        if self._may_look_ahead and RESULTS_FROM in feed:
            made = graph(arrays | {RESULTS_FROM: as_numpy(feed[RESULTS_FROM])})
            return {name: torch.from_numpy(array) for name, array in made.items()}
        made, longer = graph(arrays), Tensors()
        for names, old, buffer in zip(groups, olds, buffers, strict=True):
            outputs = [self._outputs[name] for name in names]
            new = np.array([made[output] for output in outputs])
            longer.update(zip(outputs, _appended(old, new, buffer), strict=True))
        return {name: longer[name] if name in longer else torch.from_numpy(array) for name, array in made.items()}


def names_by_shape(tensors: Tensors, names: Iterable[str]) -> list[list[str]]:
    groups: dict[torch.Size, list[str]] = {}
    for name in names:
        groups.setdefault(tensors[name].shape, []).append(name)
    return list(groups.values())


def names_by_buffer(tensors: Tensors, names: Iterable[str]) -> list[list[str]]:
    """Groups the tensors that lie in one buffer, and leaves out those that lie in none."""
    groups: dict[int, list[str]] = {}
    for name in names:
        groups.setdefault(id(tensors[name]._base), []).append(name)
    return [group for group in groups.values() if _buffer_under(tensors[group[0]])]


def stack_of(layers: Layers) -> torch.Tensor | None:
    """Returns one view of them all, if they are the same part of each layer of a buffer, in its order."""
    first = layers[0]
    whole, buffer = first._base, _buffer_under(first)
    if whole is None or buffer is None or len(layers) != len(whole) or first.ndim != whole.ndim - 1:
        return None
    if first.stride() != whole.stride()[1:] or first.storage_offset() >= whole.stride(0):
        return None
    stack = whole.as_strided((len(layers), *first.shape), whole.stride(), first.storage_offset())
    return stack if all(map(torch.Tensor.is_set_to, layers, stack.unbind())) else None


def fingerprint(layers: Layers) -> Array:
    """Returns weighted sums for each position, which move with any value there. A hash takes five times as long."""
    stack = stack_of(layers)
    values = np.array(list(map(as_numpy, layers))) if stack is None else as_numpy(stack)
    rows = values.reshape(-1, *values.shape[-2:])
    sums: Array = np.einsum("r,rpw->pw", np.linspace(1, 2, len(rows), dtype=np.float32), rows)
    return sums


def new_stack(shape: Sequence[int], final_length: int = 0) -> tuple[torch.Tensor, Array]:
    """Returns zeros in a new buffer, which has room to reach `final_length` and some more.

    The array is the same memory, for the caller to fill with finite values.
    """
    *leading, length, width = shape
    capacity = max(length, final_length)
    capacity += max(_MIN_ROOM, capacity // _ROOM_SHARE)
    array = np.zeros((*leading, capacity, width), np.float32)
    with torch.inference_mode(False):  # A tensor of that mode would not count its changes.
        whole = torch.from_numpy(array)
    note_as_finite(whole, _Buffer(array, length))
    return whole.narrow(-2, 0, length), array[..., :length, :]


def copy_layers(layers: Layers, target: Array) -> None:
    for layer, place in zip(layers, target, strict=True):
        place[...] = as_numpy(layer)


def with_room(parts: Sequence[Layers], final_length: int = 0) -> Layers:
    """Joins finite parts of a cache: in the first one's buffer if they fit, or else in a new one."""
    first, *others = parts
    stack, rest = _lengthened(first, sum(part[0].shape[-2] for part in others), _buffer_of(first), final_length)
    for part in others:
        length = part[0].shape[-2]
        copy_layers(part, rest[..., :length, :])
        rest = rest[..., length:, :]
    return stack.unbind()


def _buffer_under(tensor: torch.Tensor) -> _Buffer | None:
    """Returns the buffer of which a tensor is a view, unless the model's code has written to that."""
    note = None if tensor._base is None else note_of(tensor._base)
    return note if isinstance(note, _Buffer) else None


def _buffer_of(layers: Layers) -> _Buffer | None:
    """Returns the buffer whose whole filled part these are."""
    buffer, stack = _buffer_under(layers[0]), stack_of(layers)
    if buffer is None or stack is None or stack.storage_offset():
        return None
    shape = buffer.array.shape
    return buffer if stack.shape == (*shape[:-2], buffer.filled, shape[-1]) else None


def _appended(old: Layers, new: Array, buffer: _Buffer | None) -> Layers:
    if not np.isfinite(new).all():  # The guard will find it, in the rows of whichever request it belongs to.
        return [torch.cat(pair, -2) for pair in zip(old, torch.from_numpy(new), strict=True)]
    stack, rest = _lengthened(old, new.shape[-2], buffer)
    rest[...] = new
    return stack.unbind()


def _lengthened(old: Layers, more: int, buffer: _Buffer | None, final_length: int = 0) -> tuple[torch.Tensor, Array]:
    """Returns a stack that starts with `old` and has `more` positions, and their memory for the caller to fill."""
    *leading, start, width = old[0].shape
    end, whole = start + more, old[0]._base
    if buffer is not None and whole is not None and _claim(buffer, start, end):
        return whole.narrow(-2, 0, end), buffer.array[..., start:end, :]
    stack, array = new_stack((len(old), *leading, end, width), final_length)
    copy_layers(old, array[..., :start, :])
    return stack, array[..., start:, :]


def _claim(buffer: _Buffer, start: int, end: int) -> bool:
    """Takes positions for one writer. Two threads may each go on from the same cache."""
    with _claiming:
        is_free = buffer.filled == start and end <= buffer.array.shape[-2]
        if is_free:
            buffer.filled = end
        return is_free
