"""Takes the saved weights out of a worker's resident memory, once loading has read them."""

import ctypes
import mmap
import re
import threading
from pathlib import Path

_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) .*?^Anonymous: +(\d+) .*?^Swap: +(\d+) ", re.M | re.S)


def release_pages_of(file: Path) -> None:
    """Unmaps the pages that this process has read of a file. One that is needed again comes back by itself.

    Checking a few values of each weight maps nearly all of them, though a graph reads only its own packed copies.
    A mapping that was written to is left alone, as its changes would be lost. So are all, if another thread runs.
    """
    if threading.active_count() > 1:
        return
    madvise, inode = ctypes.CDLL(None).madvise, file.stat().st_ino
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for found in _MAPPING.finditer(Path("/proc/self/smaps").read_text(errors="replace")):
        start, end = int(found[1], 16), int(found[2], 16)
        if int(found[3]) == inode and found[4] == found[5] == "0":
            madvise(start, end - start, mmap.MADV_DONTNEED)
