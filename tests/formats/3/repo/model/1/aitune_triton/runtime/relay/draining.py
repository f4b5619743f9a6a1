"""Lets whoever stops the server refuse new requests, and learn when the accepted ones are answered.

The stopper names a file in a folder of its own. Each relay holds a shared lock on that folder, until the file exists
and it has no request left.
"""

import fcntl
import os
from pathlib import Path

DRAINING_VARIABLE = "AITUNE_TRITON_DRAINING"


class Draining:
    """One relay's side of that. Without a file, it never begins."""

    def __init__(self, file: str | None) -> None:
        self._file = Path(file) if file else None
        self._lock = os.open(self._file.parent, os.O_RDONLY) if self._file else None
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_SH)

    @property
    def has_begun(self) -> bool:
        return self._file is not None and self._file.exists()

    def report_done(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
