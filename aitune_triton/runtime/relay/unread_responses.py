"""Bounds the memory that Triton spends on responses which the clients of streams do not read.

Triton does not say how far a client has read. What shows is that its memory grows while responses are sent, as it does
not when they are read as fast as they are made.
"""

import collections
import os
from collections.abc import Callable
from pathlib import Path

MAX_UNREAD_BYTES = 128 << 20
_BYTES_BETWEEN_LOOKS = 1 << 20
_OVERHEAD_OF_A_RESPONSE = 2048
_MAX_GROWTH_PER_BYTE = 8
"""Triton holds a response in several forms, one of them JSON. More growth than this has another cause."""


def memory_of_triton() -> int:
    """Returns the bytes that our parent process holds, apart from files and shared memory."""
    _, resident, shared, *_ = map(int, Path(f"/proc/{os.getppid()}/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


class UnreadResponses:
    """Estimates the unread bytes of all streams together."""

    def __init__(self, read_memory: Callable[[], int] = memory_of_triton) -> None:
        self._read_memory = read_memory
        self._memory = read_memory()
        self._unread = self._sent = 0
        self._sent_by_slot: collections.Counter[int] = collections.Counter()

    def note_sent(self, slot: int, size: int) -> int | None:
        """Notes a response that was sent. Past the limit, returns the slot of the stream that added most just now."""
        self._sent += size + _OVERHEAD_OF_A_RESPONSE
        self._sent_by_slot[slot] += size + _OVERHEAD_OF_A_RESPONSE
        if self._sent < _BYTES_BETWEEN_LOOKS:
            return None
        before, self._memory = self._memory, self._read_memory()
        growth = min(self._memory - before, self._sent * _MAX_GROWTH_PER_BYTE)
        self._unread = max(0, self._unread + growth)
        ((largest, _),) = self._sent_by_slot.most_common(1)
        is_still_growing = growth > self._sent // 4
        self._sent = 0
        self._sent_by_slot.clear()
        return largest if is_still_growing and self._unread > MAX_UNREAD_BYTES else None

    def forget(self, slot: int) -> None:
        """Notes that a stream has ended, as another may get its slot."""
        self._sent_by_slot.pop(slot, None)
