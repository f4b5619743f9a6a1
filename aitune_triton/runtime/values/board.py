"""Shared memory in which the worker notes what it is doing for each request.

The relay can read it when the worker hangs or has died, and so knows which request was the cause.
"""

import ctypes
import mmap
import os
import struct
from typing import NamedTuple

_ENTRY = struct.Struct("??d")
_CLOSE_ON_EXEC = 1


class Activity(NamedTuple):
    """What goes on for the request in one slot. A request that only waits has none."""

    runs_python: bool = False
    runs_graph: bool = False
    deadline: float = 0
    """When it passes its time limit, by `time.monotonic`."""

    @property
    def is_active(self) -> bool:
        return self.runs_python or self.runs_graph


class Board:
    """One activity for each slot."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls, slots: int) -> "Board":
        # Not `os.memfd_create`, which conda's builds of Python lack.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"aitune-board", _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(descriptor, slots * _ENTRY.size)
        return cls(descriptor)

    def __getitem__(self, slot: int) -> Activity:
        return Activity(*_ENTRY.unpack_from(self._memory, slot * _ENTRY.size))

    def __setitem__(self, slot: int, activity: Activity) -> None:
        # Not `pack_into`, which first clears the entry: the relay could read that as a deadline long past.
        self._memory[slot * _ENTRY.size : (slot + 1) * _ENTRY.size] = _ENTRY.pack(*activity)

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)
