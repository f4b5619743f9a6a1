"""A request in flight, with the threads that work for it. They run only while it has the turn."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .joining import Call

_usual_wait, _usual_start, _usual_join = threading.Condition.wait, threading.Thread.start, threading.Thread.join
_this_thread = threading.local()


class OwnCondition(threading.Condition):
    """A wait on it is not one of the user's code."""

    wait = _usual_wait


@dataclass
class _Wait:
    """A thread of the user's code that waits for another."""

    condition: threading.Condition
    since: float
    error: BaseException | None = None


class Task:
    """`news` is the scheduler's, and its lock guards every field here."""

    def __init__(self, number: int, mutex: threading.Lock, news: OwnCondition) -> None:
        self.number = number
        self.calls: list[Call] = []
        """Those that its threads are waiting in."""
        self.running = 0
        self.has_turn = self.is_answered = self.is_over = False
        self.keeps_turn = False
        """Until it is answered."""
        self.has_busy_threads = False
        """One was still running long after another had made a call, so it is not waited for again."""
        self.thread_error: BaseException | None = None
        self._news, self._changed = news, OwnCondition(mutex)
        self._waking = 0
        self._first_wait: _Wait | None = None
        self._first_thread: threading.Thread | None = None

    @property
    def wants_turn(self) -> bool:
        return self._waking > 0 or any(call.is_done for call in self.calls)

    @property
    def is_quiet(self) -> bool:
        return not (self.running or self.wants_turn)

    @property
    def has_begun(self) -> bool:
        return self._first_thread is not None

    @property
    def is_in_first_thread(self) -> bool:
        return threading.current_thread() is self._first_thread

    def start(self, work: Callable[[], None]) -> None:
        """In its first turn."""
        self._first_thread = threading.Thread(target=work, daemon=True)
        self.start_thread(self._first_thread)

    def start_thread(self, thread: threading.Thread) -> None:
        work = thread.run

        def run() -> None:
            _this_thread.task = self
            try:
                work()
            except Exception as error:
                self.thread_error = self.thread_error or error
                raise
            finally:
                self._count_running(-1)

        thread.run = run  # type: ignore[method-assign]
        self._count_running(1)
        try:
            _usual_start(thread)
        except RuntimeError:
            self._count_running(-1)
            raise

    def wake_threads(self) -> None:
        """With the lock held."""
        self._changed.notify_all()

    def wait_in(self, call: Call) -> None:
        with self._changed:
            self.calls.append(call)
            self.running -= 1
            self._news.notify()
            self._changed.wait_for(lambda: self.is_over or (call.is_done and self.has_turn))
            self.calls.remove(call)
            self.running += 1

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._count_running(-1)
        try:
            yield
        finally:
            self._wait_for_turn()

    def wait_on(self, condition: threading.Condition, timeout: float | None) -> bool:
        wait = _Wait(condition, time.monotonic())
        self._first_wait = wait if self.is_in_first_thread else self._first_wait
        self._count_running(-1)
        try:
            was_notified = _usual_wait(condition, timeout)
        finally:
            self._first_wait = None if self.is_in_first_thread else self._first_wait
            condition.release()  # Whoever has the turn may need it.
            self._wait_for_turn()
            condition.acquire()
        if wait.error:
            raise wait.error
        return was_notified

    def pass_on_thread_error(self, after_seconds: float) -> None:
        """A streamer would wait for ever on a thread that has died. Without the lock held."""
        wait = self._first_wait
        if self.thread_error and wait and time.monotonic() > wait.since + after_seconds:
            wait.error = self.thread_error
            with wait.condition:
                wait.condition.notify_all()

    def _wait_for_turn(self) -> None:
        with self._changed:
            self._waking += 1
            self._news.notify()
            self._changed.wait_for(lambda: self.is_over or self.has_turn)
            self._waking -= 1
            self.running += 1

    def _count_running(self, change: int) -> None:
        with self._changed:
            self.running += change
            self._news.notify()


def current_task() -> Task | None:
    """None in a thread that no request started, or that outlived its request."""
    task: Task | None = getattr(_this_thread, "task", None)
    return None if task is None or task.is_over else task


def keep_turn() -> None:
    """No other request runs until this one is answered."""
    if task := current_task():
        task.keeps_turn = True


def follow_threads() -> None:
    """From now on, a task knows which threads it starts and when they wait, as queues, events and futures do.

    This changes the `threading` module, so it is for a process of our own.
    """

    def wait(self: threading.Condition, timeout: float | None = None) -> bool:
        task = current_task()
        return task.wait_on(self, timeout) if task else _usual_wait(self, timeout)

    def start(self: threading.Thread) -> None:
        task = current_task()
        (task.start_thread if task else _usual_start)(self)

    def join(self: threading.Thread, timeout: float | None = None) -> None:
        task = current_task()
        with task.waiting() if task else contextlib.nullcontext():
            _usual_join(self, timeout)

    threading.Condition.wait, threading.Thread.start, threading.Thread.join = wait, start, join  # type: ignore[method-assign]
