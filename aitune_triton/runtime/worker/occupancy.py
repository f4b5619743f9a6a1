"""Lets an instance use the cores of the others while they are idle.

One request alone is fastest on all cores. Many are fastest with a share for each instance, since one's Python then runs
beside another's graph.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator

from ..graphs.guard import Runner

# The kernel's `struct flock`: the type, and then zeros for the whole file.
_ANY_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)


class Occupancy:
    """A worker at work holds a shared lock. That needs no file of ours, and ends with a worker that dies."""

    def __init__(self, server_id: int) -> None:
        self._anchor = os.open(f"/proc/{server_id}", os.O_RDONLY)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        fcntl.lockf(self._anchor, fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.lockf(self._anchor, fcntl.LOCK_UN)

    def others_are_idle(self) -> bool:
        (kind,) = struct.unpack_from("h", fcntl.fcntl(self._anchor, fcntl.F_GETLK, _ANY_LOCK))
        return bool(kind == fcntl.F_UNLCK)

    def either(self, alone: Runner, among_others: Runner) -> Runner:
        return lambda feed: (alone if self.others_are_idle() else among_others)(feed)
