"""Wakes the thread that gets the turn on the core where the last turn ended.

Left to itself, the kernel picks an idle core, and the interpreter's objects have to follow the turn from cache to
cache. A thread is held to a core only until it has woken, so the user's code and its threads may use them all.
"""

import contextlib
import ctypes
import os
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from ..threads import OUR_THREAD, PlainCondition, plain_start, plain_wait

T = TypeVar("T")
_THIS_THREAD = 0

current_core: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu  # `CDLL` would let go of the GIL for the call.


class HandoverCondition(PlainCondition):
    """A condition whose waiters can be woken on a chosen core."""

    def __init__(self, lock: threading.Lock) -> None:
        super().__init__(lock)
        self._is_held_to_a_core: dict[int, bool] = {}
        """By the id of each thread that waits."""

    def wait(self, timeout: float | None = None) -> bool:
        thread_id = threading.get_native_id()
        self._is_held_to_a_core[thread_id] = False
        try:
            return plain_wait(self, timeout)
        finally:
            if self._is_held_to_a_core.pop(thread_id):
                _let_go(thread_id)

    def notify_all_on(self, core: int) -> None:
        for thread_id in self._is_held_to_a_core:
            self._is_held_to_a_core[thread_id] = True
            _hold(thread_id, core)
        self.notify_all()


class SpareThread(Generic[T]):
    """A thread that waits to call `work` once. It can be woken before it has been started."""

    def __init__(self, work: Callable[[T], None]) -> None:
        self._work = work
        self._inbox: queue.SimpleQueue[T | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=OUR_THREAD, daemon=True)

    def start(self) -> None:
        """Starts it on the caller's core, which is free, as the caller waits for that."""
        _hold(threading.get_native_id(), current_core())
        try:
            plain_start(self._thread)
        finally:
            _let_go(_THIS_THREAD)

    def wake_on(self, core: int, argument: T) -> None:
        if self._thread.native_id:
            _hold(self._thread.native_id, core)
        self._inbox.put(argument)

    def dismiss(self) -> None:
        self._inbox.put(None)

    def _run(self) -> None:
        if (argument := self._inbox.get()) is not None:
            _let_go(_THIS_THREAD)
            self._work(argument)


def _hold(thread_id: int, core: int) -> None:
    if thread_id != os.getpid():  # The main thread's cores are the record of which may be used.
        _allow(thread_id, {core})


def _let_go(thread_id: int) -> None:
    """Gives a thread the main thread's cores. They are read anew, as a container's can change while it runs."""
    _allow(thread_id, os.sched_getaffinity(os.getpid()))


def _allow(thread_id: int, cores: set[int]) -> None:
    with contextlib.suppress(OSError, ValueError):  # A sandbox may forbid it, or hide the core. Only speed is lost.
        os.sched_setaffinity(thread_id, cores)
