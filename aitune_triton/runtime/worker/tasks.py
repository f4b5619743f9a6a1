"""A request in flight, with the threads that work for it. They run only while it has the turn."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..graphs.guard import Tensors
from ..threads import SECONDS_TO_READ, interrupt_wait, plain_start, plain_wait, work_for
from ..values.messages import Failure, Request, Stopped
from .batching import Batcher
from .handover import HandoverCondition
from .scheduler import Batch, Call, State, Task


@dataclass(eq=False)
class GraphCall(Call):
    """A call with what it takes to run it. Its `feed` is for the graph that batches, which may be another."""

    grouping: Batcher | None = None
    run_unbatched: Callable[[], Tensors] = dict
    outcome: Tensors | BaseException | None = None
    batch_to_run: Batch | None = None
    """A batch is run by the thread that waits in its first call."""


class Dispatcher(Protocol):
    """What a task tells the holder of the turns, with the lock held."""

    def on_thread_waiting(self, task: "RequestTask") -> None: ...

    def on_thread_waking(self, task: "RequestTask") -> None: ...


class RequestTask(Task):
    """A task with its threads. The lock that it is given guards every field."""

    def __init__(self, requests: Sequence[Request], lock: threading.Lock, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.requests = list(requests)
        """One, unless `batch_requests` merged several."""
        self.changed = HandoverCondition(lock)
        self.busy_threads = 0
        """Those that run Python."""
        self.waking_threads = 0
        """Those that have come out of a wait, and go on in its next turn."""
        self.paused_threads = 0
        """Those that have passed the turn on, as it had lasted long."""
        self.helpers = 0
        """The threads that its code started, and that have not ended."""
        self.has_restless_helper = False
        """One thread stayed busy long after another began to wait. While it does, graphs are called without a batch."""
        self.helpers_use_model = False
        self.is_answered = False
        self.is_over = False
        """It is answered, and nothing waits for its helpers any more."""
        self.turn_started_at = 0.0
        self.own_seconds = 0.0
        """What counts towards its time limit: its turns and the batches that it was in, since it last responded."""
        self.cancelled: dict[int, Failure] = {}
        """By slot, its requests that nobody waits for any more."""
        self.stop: Stopped | None = None
        """Once this is raised, it is the outcome, even if the user's code catches it."""
        self._dispatcher = dispatcher
        self._first_thread: threading.Thread | None = None
        self._first_is_blocked = False
        self._first_waits_on: threading.Condition | None = None
        self._helper_error: BaseException | None = None
        self._is_interrupted = False

    @property
    def is_quiet(self) -> bool:
        """Tells whether none of its threads runs, or is about to."""
        return not (self.busy_threads or self.waking_threads or any(call.is_done for call in self.calls))

    @property
    def is_in_first_thread(self) -> bool:
        return threading.current_thread() is self._first_thread

    @property
    def may_raise_here(self) -> bool:
        """Tells whether this thread may be stopped. The first one might wait for it in a way that we cannot end."""
        return self.is_in_first_thread or self._first_is_blocked

    def begin(self) -> None:
        """Makes the calling thread its first."""
        self._first_thread = threading.current_thread()
        work_for(self)

    def start_thread(self, thread: threading.Thread) -> None:
        work = thread.run

        def run() -> None:
            work_for(self)
            try:
                work()
            except Stopped as stop:
                self._helper_error = stop
            except Exception as error:
                self._helper_error = self._helper_error or error
                raise
            finally:
                self._end_helper()

        thread.run = run  # type: ignore[method-assign]
        with self.changed:
            self.busy_threads += 1
            self.helpers += 1
        try:
            with self._as_no_ones_thread():  # `start` waits for the new thread, which is no reason to pass the turn.
                plain_start(thread)
        except RuntimeError:
            self._end_helper()
            raise

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """Marks the calling thread as waiting for another, and afterwards waits for the turn."""
        self._block()
        try:
            yield
        finally:
            self._unblock()

    def wait_on(self, condition: threading.Condition, timeout: float | None) -> bool:
        """Waits as `Condition.wait` does. The first thread raises the error of a helper that will never wake it."""
        is_first = self.is_in_first_thread
        if is_first:
            self._first_waits_on = condition
        is_in_vain = is_first and self._has_lost_its_helpers() and (timeout is None or timeout > SECONDS_TO_READ)
        self._block()
        try:
            was_notified = plain_wait(condition, SECONDS_TO_READ if is_in_vain else timeout)
        finally:
            if is_first:
                self._first_waits_on = None
            condition.release()  # Whoever has the turn may need it.
            self._unblock()
            condition.acquire()
        if is_first and (self._is_interrupted or (is_in_vain and not was_notified)):
            error, self._helper_error, self._is_interrupted = self._helper_error, None, False
            assert error is not None
            raise error
        return was_notified

    def _has_lost_its_helpers(self) -> bool:
        return self._helper_error is not None and not self.helpers

    def _end_helper(self) -> None:
        with self.changed:
            self.helpers -= 1
        if self._has_lost_its_helpers() and (condition := self._first_waits_on):
            with condition:
                if self._first_waits_on is condition:
                    self._is_interrupted = interrupt_wait(condition)
        with self.changed:
            self.busy_threads -= 1
            self._dispatcher.on_thread_waiting(self)

    def _block(self) -> None:
        with self.changed:
            self._first_is_blocked |= self.is_in_first_thread
            self.busy_threads -= 1
            self._dispatcher.on_thread_waiting(self)

    def _unblock(self) -> None:
        with self.changed:
            self._first_is_blocked &= not self.is_in_first_thread
            self.waking_threads += 1
            self._dispatcher.on_thread_waking(self)
            self.changed.wait_for(lambda: self.is_over or self.state is State.RUNNING)
            self.waking_threads -= 1
            self.busy_threads += 1

    @contextlib.contextmanager
    def _as_no_ones_thread(self) -> Iterator[None]:
        work_for(None)
        try:
            yield
        finally:
            work_for(self)
