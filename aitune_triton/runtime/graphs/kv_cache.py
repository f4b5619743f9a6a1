"""Keeps a KV cache in buffers with room to spare, so that a step writes only its new entries.

The model's code gets views of the filled part. Only the latest view of a buffer can be appended to. Any other tensor,
such as a cropped cache or reordered beams, is copied into a new buffer, so no view that was handed out ever changes.
The positions are always the last axis but one.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..specs import CACHE_RETURNED, CACHE_ROOM
from ..values.wire import Array
from .finite import is_finite, note_as_finite, note_of
from .tensors import Runner, Tensors, as_numpy

_MIN_ROOM = 32
_ROOM_SHARE = 16
"""A step also multiplies by the room, so that is kept to a small share. A full buffer is copied into a larger one."""

_NONE = torch.zeros(1, dtype=torch.int64)
_claiming = threading.Lock()


@dataclass
class _Buffer:
    """The memory of one tensor of a cache. Writing through `array` does not count as a change of the tensor."""

    array: Array
    filled: int


class CacheAppender:
    """Runs a graph that can return only what it appends. `outputs` names, for each cache input, its longer output.

    The inputs have passed the guard, so they are taken to be finite.
    """

    def __init__(self, outputs: Mapping[str, str]) -> None:
        self._outputs = outputs

    def run(self, graph: Runner, feed: Tensors) -> Tensors:
        buffers = {name: _buffer_of(feed[name]) for name in self._outputs}
        rooms = {buffer and buffer.array.shape[-2] - buffer.filled for buffer in buffers.values()}
        room = rooms.pop() if len(rooms) == 1 else None
        wholes = {name: _base_of(feed[name]) for name in self._outputs} if room else {}
        made = graph(feed | wholes | {CACHE_ROOM: torch.tensor([room or 0]), CACHE_RETURNED: _NONE})
        for name, output in self._outputs.items():
            made[output] = _appended(feed[name], made[output], buffers[name])
        return made


def new_cache(shape: Sequence[int], final_length: int = 0) -> tuple[torch.Tensor, Array]:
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


def with_room(parts: Sequence[torch.Tensor], final_length: int = 0) -> torch.Tensor:
    """Joins finite parts of a cache: in the first one's buffer if they fit, or else in a new one."""
    return _joined(parts, _buffer_of(parts[0]), final_length)


def is_in_a_buffer(tensor: torch.Tensor) -> bool:
    return isinstance(note_of(_base_of(tensor)), _Buffer)


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _buffer_of(tensor: torch.Tensor) -> _Buffer | None:
    """Returns the buffer whose whole filled part a tensor is, unless the model's code has written to it."""
    whole = _base_of(tensor)
    buffer = note_of(whole)
    if not isinstance(buffer, _Buffer) or tensor.storage_offset() or tensor.stride() != whole.stride():
        return None
    shape = buffer.array.shape
    return buffer if tensor.shape == (*shape[:-2], buffer.filled, shape[-1]) else None


def _appended(old: torch.Tensor, new: torch.Tensor, buffer: _Buffer | None) -> torch.Tensor:
    if not is_finite(new):
        return torch.cat([old, new], -2)  # The guard will find it, in the rows of whichever request it belongs to.
    return _joined([old, new], buffer)


def _joined(parts: Sequence[torch.Tensor], buffer: _Buffer | None, final_length: int = 0) -> torch.Tensor:
    *leading, start, width = parts[0].shape
    end = start + sum(part.shape[-2] for part in parts[1:])
    if buffer is not None and _claim(buffer, start, end):
        cache, array, missing = _base_of(parts[0]).narrow(-2, 0, end), buffer.array[..., start:end, :], parts[1:]
    else:
        (cache, array), missing = new_cache((*leading, end, width), final_length), parts
    if missing:
        np.concatenate(list(map(as_numpy, missing)), -2, out=array)
    return cache


def _claim(buffer: _Buffer, start: int, end: int) -> bool:
    """Takes positions for one writer. Two threads may each go on from the same cache."""
    with _claiming:
        is_free = buffer.filled == start and end <= buffer.array.shape[-2]
        if is_free:
            buffer.filled = end
        return is_free
