"""Keeps a stream from waiting for ever on a thread that has died, as a streamer does when `generate()` fails."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Time for the reader to take what the thread had made before it failed.
_SECONDS_BETWEEN_LOOKS = 0.2


@contextlib.contextmanager
def thread_errors_raised() -> Iterator[None]:
    """Raises another thread's error in the main thread, once that waits. Only the main thread can be woken."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    errors: list[BaseException] = []
    usual_hook, usual_handler = threading.excepthook, signal.getsignal(signal.SIGALRM)

    def on_thread_error(arguments: threading.ExceptHookArgs) -> None:
        if not isinstance(arguments.exc_value, Exception):
            usual_hook(arguments)
            return
        errors.append(arguments.exc_value)
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LOOKS)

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
