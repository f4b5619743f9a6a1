"""Every change that we make to the `threading` module.

The usual way to stream runs `generate()` in a thread, and reads a queue meanwhile. That asks two things of us:

- A request may give up its turn only while all its threads wait, or one of them would run in another request's state.
  Python has no hook for a thread's start or its waits, so `follow_threads` replaces three methods. Queues, events,
  futures and semaphores all wait in `Condition.wait`.
- If `generate()` fails, the reader would wait for ever. So a thread's error is raised in the one that waits for it.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Protocol

# Time for the reader to take what the thread had made before it failed.
SECONDS_TO_READ = 0.2

OUR_THREAD = "aitune-triton"
"""The name of the threads that the worker itself starts."""

plain_wait, plain_start, _plain_join = threading.Condition.wait, threading.Thread.start, threading.Thread.join
_this_thread = threading.local()


class ThreadOwner(Protocol):
    """The request that a thread works for."""

    is_over: bool

    def start_thread(self, thread: threading.Thread) -> None: ...

    def wait_on(self, condition: threading.Condition, timeout: float | None) -> bool: ...

    def blocked(self) -> contextlib.AbstractContextManager[None]: ...


class PlainCondition(threading.Condition):
    """A condition of our own, on which a wait is not one of the user's code."""

    wait = plain_wait


def work_for(owner: ThreadOwner | None) -> None:
    """Says which request the calling thread works for."""
    _this_thread.owner = owner


# A forked child, such as a DataLoader's, has a copy of the turns' lock, which nobody would ever release there.
os.register_at_fork(after_in_child=lambda: work_for(None))


def current_owner() -> ThreadOwner | None:
    """Returns None in a thread that no request started, or that has outlived its request."""
    owner: ThreadOwner | None = getattr(_this_thread, "owner", None)
    return None if owner is None or owner.is_over else owner


def follow_threads() -> Callable[[], None]:
    """Tells each request which threads it starts and when they wait. Returns the function that undoes this."""

    def wait(self: threading.Condition, timeout: float | None = None) -> bool:
        owner = current_owner()
        return owner.wait_on(self, timeout) if owner else plain_wait(self, timeout)

    def start(self: threading.Thread) -> None:
        if owner := current_owner():
            owner.start_thread(self)
        else:
            plain_start(self)

    def join(self: threading.Thread, timeout: float | None = None) -> None:
        owner = current_owner()
        with owner.blocked() if owner else contextlib.nullcontext():
            _plain_join(self, timeout)

    def install(*methods: Callable[..., object]) -> None:
        threading.Condition.wait, threading.Thread.start, threading.Thread.join = methods  # type: ignore[method-assign, assignment]

    install(wait, start, join)
    return lambda: install(plain_wait, plain_start, _plain_join)


def interrupt_wait(condition: threading.Condition) -> bool:
    """Wakes the threads that wait on a condition, whose lock is held. Returns False if they had been woken already."""
    is_waited_on = bool(condition._waiters)  # type: ignore[attr-defined]
    condition.notify_all()
    return is_waited_on


@contextlib.contextmanager
def thread_errors_raised() -> Iterator[None]:
    """Raises another thread's error in the main thread, once that waits. For a build, where no request owns threads."""
    if current_owner() or threading.current_thread() is not threading.main_thread():
        yield
        return
    errors: list[BaseException] = []
    usual_hook, usual_handler = threading.excepthook, signal.getsignal(signal.SIGALRM)

    def on_thread_error(arguments: threading.ExceptHookArgs) -> None:
        if not isinstance(arguments.exc_value, Exception):
            usual_hook(arguments)
            return
        errors.append(arguments.exc_value)
        signal.setitimer(signal.ITIMER_REAL, SECONDS_TO_READ, SECONDS_TO_READ)

    def wake(_: int, frame: FrameType | None) -> None:
        if errors and frame is not None and frame.f_code.co_filename == threading.__file__:
            raise errors[0]

    signal.signal(signal.SIGALRM, wake)
    threading.excepthook = on_thread_error
    try:
        yield
    finally:
        threading.excepthook = usual_hook
        if errors:
            signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual_handler)
