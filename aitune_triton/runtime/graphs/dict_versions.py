"""Shows at once that none of a thousand dicts has been written to.

Up to Python 3.12 each dict holds a number that every write changes (PEP 509). After a graph has run, none of them is in
the CPU's cache. One gather waits for them all together, where a loop in Python would wait for each in turn.
"""

import ctypes
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_WORD = ctypes.sizeof(ctypes.c_uint64)
# After an object's header come the dict's length, and its version.
_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
ARE_KEPT = sys.implementation.name == "cpython" and sys.version_info < (3, 13)


def version_reader(dicts: Sequence[dict[Any, Any]]) -> Callable[[], bytes]:
    """The function holds the dicts, so their addresses stay theirs. Needs `ARE_KEPT`."""
    if not dicts:
        return bytes
    addresses = np.array([id(table) + _OFFSET for table in dicts], np.intp)
    start, places = int(addresses.min()), (addresses - addresses.min()) // _WORD
    layout = {"data": (start, True), "shape": (int(places.max()) + 1,), "typestr": "=u8", "version": 3}
    # Only the words at `places` may be read.
    memory = np.asarray(types.SimpleNamespace(__array_interface__=layout, dicts=tuple(dicts)))
    return lambda: memory[places].tobytes()
