"""Keeps a KV cache in buffers with room to spare, so that a step writes only its new entries.

The tensors of a cache that have one shape share a buffer, as a *stack* along its first axis. A step thus handles them
all at once, and a buffer is large enough for huge pages, which are five times as quick to get. To PyTorch each layer is
a storage of its own, or pickling one would write them all.

The model's code gets views of the filled part. Only the latest views of a buffer can be appended to. Any other tensors,
such as a cropped cache or reordered beams, are copied into a new buffer, so no view that was handed out ever changes.
The positions are always the last axis but one.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np
import torch

from ..specs import CACHE_RETURNED, CACHE_ROOM, RESULTS_FROM
from ..values.wire import Array, Arrays
from .finite import note_as_finite, note_of
from .spare_memory import SPARE_MEMORY
from .tensors import Tensors, as_numpy

_MIN_ROOM = 32
_ROOM_SHARE = 16
"""A step also multiplies by the room, so that is kept to a small share. A full buffer is copied into a larger one."""

_NO_OLD_ENTRIES = np.zeros(1, np.int64)
_claiming = threading.Lock()

Layers = Sequence[torch.Tensor]
"""Tensors of one cache that have the same shape. To be copied from, they may be stacked as one tensor."""


@dataclass(eq=False)
class _Buffer:
    """The memory of a stack. Writing through `array` does not count as a change of its tensors."""

    array: Array
    filled: int


@dataclass(frozen=True)
class Stack:
    """The same part of each layer of a buffer. `wholes` are the layers' tensors, with their room."""

    buffer: _Buffer
    wholes: Layers
    array: Array

    def part(self, *index: slice | EllipsisType) -> "Stack":
        """Takes that part of each layer."""
        return Stack(self.buffer, self.wholes, self.array[(slice(None), *index)])

    def whole_buffer(self) -> "Stack":
        return Stack(self.buffer, self.wholes, self.buffer.array)

    def is_same_as(self, other: "Stack") -> bool:
        return self.buffer is other.buffer and (self._offset, self.array.shape) == (other._offset, other.array.shape)

    def layers(self) -> Layers:
        form = self.array.shape[1:], self.wholes[0].stride(), self._offset
        return [whole.as_strided(*form) for whole in self.wholes]

    @property
    def _offset(self) -> int:
        return int(self.array.ctypes.data - self.buffer.array.ctypes.data) // self.array.itemsize


class CacheAppender:
    """Runs a graph that can return only what it appends. `outputs` names, for each cache input, its longer output.

    The inputs have passed the guard, so they are taken to be finite.
    """

    def __init__(self, outputs: Mapping[str, str], input_names: Sequence[str], may_look_ahead: bool = False) -> None:
        self._outputs = outputs
        self._may_look_ahead = may_look_ahead
        self._other_inputs = [name for name in input_names if name not in outputs]

    def run(self, graph: Callable[[Arrays], Arrays], feed: Tensors) -> Tensors:
        """Returns the graph's outputs. A feed with `RESULTS_FROM` holds guesses, whose entries are returned alone."""
        groups = names_by_shape(feed, self._outputs)
        olds = [[feed[name] for name in names] for names in groups]
        stacks = list(map(_latest_stack_of, olds))
        room = _common_room(stacks)
        arrays = {name: as_numpy(feed[name]) for name in self._other_inputs}
        for names, old, stack in zip(groups, olds, stacks, strict=True):
            arrays.update(zip(names, stack.buffer.array if stack and room else map(as_numpy, old), strict=True))
        arrays |= {CACHE_ROOM: np.array([room]), CACHE_RETURNED: _NO_OLD_ENTRIES}
        if self._may_look_ahead and RESULTS_FROM in feed:
            made = graph(arrays | {RESULTS_FROM: as_numpy(feed[RESULTS_FROM])})
            return {name: torch.from_numpy(array) for name, array in made.items()}
        made, longer = graph(arrays), Tensors()
        for names, old, stack in zip(groups, olds, stacks, strict=True):
            outputs = [self._outputs[name] for name in names]
            new = np.array([made[output] for output in outputs])
            longer.update(zip(outputs, _appended(old, new, stack), strict=True))
        return {name: longer[name] if name in longer else torch.from_numpy(array) for name, array in made.items()}


def names_by_shape(tensors: Tensors, names: Iterable[str]) -> list[list[str]]:
    groups: dict[torch.Size, list[str]] = {}
    for name in names:
        groups.setdefault(tensors[name].shape, []).append(name)
    return list(groups.values())


def names_by_buffer(tensors: Tensors, names: Iterable[str]) -> list[list[str]]:
    """Groups the tensors that lie in one buffer, and leaves out those that lie in none."""
    groups: dict[_Buffer, list[str]] = {}
    for name in names:
        if place := _place_of(tensors[name]._base):
            groups.setdefault(place[0], []).append(name)
    return list(groups.values())


def stack_of(layers: Layers) -> Stack | None:
    """Returns None unless they are the same part of each layer of a buffer, in order, and still unwritten."""
    first, wholes = layers[0], [base for layer in layers if (base := layer._base) is not None]
    if len(wholes) < len(layers) or (place := _place_of(wholes[0])) is None:
        return None
    buffer, shape, stride, offset = place[0], first.shape, wholes[0].stride(), first.storage_offset()
    array = buffer.array
    start, step = array.ctypes.data + offset * array.itemsize, array.strides[0]
    expected = [((buffer, number), start + number * step, shape, stride) for number in range(len(array))]
    found = [(note_of(w), t.data_ptr(), t.shape, t.stride()) for w, t in zip(wholes, layers, strict=True)]
    if found != expected:
        return None
    view = np.ndarray((len(array), *shape), array.dtype, array, offset * array.itemsize, array.strides)
    return Stack(buffer, wholes, view)


def fingerprint(layers: Layers) -> Array:
    """Returns randomly weighted sums for each position. A hash of the values would take five times as long."""
    stack = stack_of(layers)
    values = stack.array if stack else np.array(list(map(as_numpy, layers)))
    rows = values.reshape(-1, *values.shape[-2:])
    sums: Array = np.einsum("r,rpw->pw", 1 + np.random.default_rng(0).random(len(rows), np.float32), rows)
    return sums


def new_stack(shape: Sequence[int], final_length: int = 0) -> Stack:
    """Returns zeros in a new buffer, which has room to reach `final_length` and some more.

    It is for the caller to fill with finite values.
    """
    *leading, length, width = shape
    capacity = max(length, final_length)
    capacity += max(_MIN_ROOM, capacity // _ROOM_SHARE)
    buffer = _Buffer(SPARE_MEMORY.zeros((*leading, capacity, width)), length)
    with torch.inference_mode(False):  # A tensor of that mode would not count its changes.
        wholes = list(map(torch.from_numpy, buffer.array))
    for number, whole in enumerate(wholes):
        note_as_finite(whole, (buffer, number))
    return Stack(buffer, wholes, buffer.array[..., :length, :])


def copy_layers(layers: Layers, target: Array) -> None:
    if isinstance(layers, torch.Tensor):
        target[...] = as_numpy(layers)
        return
    for layer, place in zip(layers, target, strict=True):
        place[...] = as_numpy(layer)


def with_room(parts: Sequence[Layers], final_length: int = 0) -> Layers:
    """Joins finite parts of a cache: in the first one's buffer if they fit, or else in a new one."""
    first, *others = parts
    start = first[0].shape[-2]
    stack = _lengthened(first, sum(part[0].shape[-2] for part in others), _latest_stack_of(first), final_length)
    for part in others:
        end = start + part[0].shape[-2]
        copy_layers(part, stack.array[..., start:end, :])
        start = end
    return stack.layers()


def _place_of(whole: torch.Tensor | None) -> tuple[_Buffer, int] | None:
    """Returns the buffer and the number of a whole layer, unless the model's code has written to it."""
    note = None if whole is None else note_of(whole)
    return note if isinstance(note, tuple) else None


def _latest_stack_of(layers: Layers) -> Stack | None:
    """Returns their stack if it is the whole filled part of its buffer."""
    if (stack := stack_of(layers)) is None:
        return None
    filled = stack.whole_buffer().part(..., slice(stack.buffer.filled), slice(None))
    return stack if stack.is_same_as(filled) else None


def _common_room(stacks: Sequence[Stack | None]) -> int:
    """Returns the positions that follow each stack in its buffer, or 0 if that is not one number for all."""
    rooms = {stack.buffer.array.shape[-2] - stack.array.shape[-2] if stack else 0 for stack in stacks}
    return rooms.pop() if len(rooms) == 1 else 0


def _appended(old: Layers, new: Array, latest: Stack | None) -> Layers:
    if not np.isfinite(new).all():  # The guard will find it, in the rows of whichever request it belongs to.
        return [torch.cat(pair, -2) for pair in zip(old, torch.from_numpy(new), strict=True)]
    stack = _lengthened(old, new.shape[-2], latest)
    stack.array[..., old[0].shape[-2] :, :] = new
    return stack.layers()


def _lengthened(old: Layers, more: int, latest: Stack | None, final_length: int = 0) -> Stack:
    """Returns a stack that starts with `old`, and has `more` positions for the caller to fill."""
    *leading, start, width = old[0].shape
    if latest and _claim(latest.buffer, start, start + more):
        return latest.whole_buffer().part(..., slice(start + more), slice(None))
    stack = new_stack((len(old), *leading, start + more, width), final_length)
    copy_layers(old, stack.array[..., :start, :])
    return stack


def _claim(buffer: _Buffer, start: int, end: int) -> bool:
    """Takes positions for one writer. Two threads may each go on from the same cache."""
    with _claiming:
        is_free = buffer.filled == start and end <= buffer.array.shape[-2]
        if is_free:
            buffer.filled = end
        return is_free
