"""Hands the memory of a cache's last buffer to the next. New pages cost more than copying into them does."""

import math
import threading
import time
import weakref
from collections.abc import Sequence

import numpy as np

from ..values.wire import Array

_MIN_ITEMS = 1 << 20
"""The allocator itself reuses anything smaller."""
_HEADROOM = 1.25
"""The next buffer is usually a little larger. A page that is never written takes no memory."""
_MAX_OVERSIZE = 2
SECONDS_KEPT = 300
"""Long enough for a conversation's next turn."""


class SpareMemory:
    """Makes arrays of float32. Once told to `keep` memory, it reuses that of the arrays which have no view left."""

    def __init__(self) -> None:
        self._is_kept = False
        self._blocks: list[tuple[Array, float]] = []
        """Each with the time when it fell free, oldest first. The garbage collector appends without the lock."""
        self._taking = threading.Lock()

    def keep(self) -> None:
        """Starts to keep memory. The caller has to call `release_unused` from time to time."""
        self._is_kept = True

    def release_unused(self, now: float, max_bytes: int) -> None:
        """Frees the oldest blocks, until the rest are recent and take no more than `max_bytes`."""
        with self._taking:
            excess = sum(block.nbytes for block, _ in self._blocks) - max_bytes
            while self._blocks and (excess > 0 or now > self._blocks[0][1] + SECONDS_KEPT):
                excess -= self._blocks.pop(0)[0].nbytes

    def zeros(self, shape: Sequence[int]) -> Array:
        size = math.prod(shape)
        if size < _MIN_ITEMS or not self._is_kept:
            return np.zeros(shape, np.float32)
        if (block := self._take(size)) is None:
            block = np.zeros(int(size * _HEADROOM), np.float32)
        else:
            block[:size] = 0
        # Views of a plain slice would refer to the block itself, and could outlive the slice.
        array = np.frombuffer(block.data, np.float32, size)
        weakref.finalize(array, lambda: self._blocks.append((block, time.monotonic())))
        return array.reshape(shape)

    def _take(self, size: int) -> Array | None:
        """Returns the block that fits best. Without one, it frees as much as a new one takes, to keep the peak down."""
        with self._taking:
            sizes = [len(block) for block, _ in self._blocks]
            if fitting := [own for own in sizes if size <= own <= size * _MAX_OVERSIZE]:
                return self._blocks.pop(sizes.index(min(fitting)))[0]
            while self._blocks and size > 0:
                size -= len(self._blocks.pop(0)[0])
            return None


SPARE_MEMORY = SpareMemory()
