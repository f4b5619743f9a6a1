"""Gives the requests in flight their turns, and runs the calls that they wait in, as few as can be.

A turn ends when one of a request's threads calls a graph and the others wait. So no two requests' Python ever runs at
once, and each can have its own version of the shared state.
"""

import collections
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from ...graphs.guard import Tensors
from ...values.limits import MOST_HELD_BYTES
from ...values.messages import Request
from ...values.wire import Arrays
from ..cancellation import Cancellation
from ..triton_link import TritonLink
from .joining import Call, run_calls
from .shared_state import Changes, RandomState, SharedState
from .tasks import OwnCondition, Task, current_task

_PATIENCE_SECONDS = 0.05
"""For a thread that is still running while another of the same request waits in a call."""
_LONG_CALL_SECONDS = 0.15
"""After this, calls of other graphs no longer wait for it."""
_SECONDS_TO_READ = 0.2
"""For a reader to take what a thread had made before it failed."""
_SECONDS_TO_STOP = 5
_MOST_CALLS_AT_ONCE = 2


Answer = Callable[[int, Request], Arrays | BaseException]
"""Answers the request of that number, in the request's own thread."""


@dataclass
class _Flight:
    """What the scheduler keeps of a task."""

    cancellation: Cancellation
    outcome: Arrays | BaseException = field(default_factory=dict)
    held_bytes: int = 0
    changes: Changes = field(default_factory=list)
    random_state: RandomState | None = None
    calls_from_threads: bool = False
    spoilt_by: Exception | None = None


class Scheduler:
    """With `most_in_flight` of 1, requests run one after the other, and nothing is swapped."""

    def __init__(self, link: TritonLink, most_in_flight: int) -> None:
        self._link = link
        self._most_in_flight = most_in_flight
        self._mutex = threading.Lock()
        self._news = OwnCondition(self._mutex)
        self._arrivals: collections.deque[tuple[int, Request]] = collections.deque()
        self._flights: dict[Task, _Flight] = {}
        self._batches: dict[Call, float] = {}
        """The first call of each that is running, and when it started."""
        self._executor = ThreadPoolExecutor(_MOST_CALLS_AT_ONCE)
        self._order = itertools.count()
        self._state: SharedState | None = None
        self._last_task: Task | None = None
        self._is_first_request = True

    def submit(self, number: int, request: Request) -> None:
        with self._news:
            self._arrivals.append((number, request))
            self._news.notify()

    def before_call(self) -> None:
        if (task := current_task()) is None:
            return
        flight = self._flights[task]
        if task.is_in_first_thread:  # If another thread stopped first, this one would wait for it for ever.
            flight.cancellation.check()
        else:
            flight.calls_from_threads = True
        if flight.spoilt_by:
            raise flight.spoilt_by

    def call(self, make_call: Callable[[], Call], alone: Callable[[], Tensors]) -> Tensors:
        task = current_task()
        is_only_one = len(self._flights) == 1 and not (self._arrivals and self._most_in_flight > 1)
        if task is None or is_only_one or task.keeps_turn or (task.has_busy_threads and task.running > 1):
            return alone()
        call, flight = make_call(), self._flights[task]
        call.order, call.key = next(self._order), call.joiner and call.joiner.key(call.feed)
        flight.held_bytes = sum(tensor.nbytes for tensor in call.feed.values())
        task.wait_in(call)
        if flight.spoilt_by or not isinstance(call.outcome, dict):
            raise flight.spoilt_by or call.outcome or SystemExit  # type: ignore[misc]
        return call.outcome

    def pass_turn(self) -> None:
        """For a loop that calls no graph."""
        self.call(lambda: Call(dict, None, {}), dict)

    def run_for_ever(self, answer: Answer, read_state: Callable[[], SharedState]) -> None:
        self._answer, self._read_state = answer, read_state
        self._renew_state()
        while True:
            with self._news:
                while (step := self._next_step()) is None:
                    self._news.wait(_LONG_CALL_SECONDS / 2 if self._batches else None)
            step()

    def _next_step(self) -> Callable[[], None] | None:
        if task := next((task for task in self._flights if task.wants_turn), None):
            return functools.partial(self._give_turn, task, None)
        has_memory = sum(flight.held_bytes for flight in self._flights.values()) < MOST_HELD_BYTES
        if self._arrivals and len(self._flights) < self._most_in_flight and has_memory:
            return functools.partial(self._admit, *self._arrivals.popleft())
        return functools.partial(self._start, calls) if (calls := self._next_calls()) else None

    def _next_calls(self) -> list[Call]:
        """The oldest, and those that can join it; by request, so that a cache's rows stay where they were."""
        is_held_up = all(time.monotonic() > start + _LONG_CALL_SECONDS for start in self._batches.values())
        if not is_held_up or len(self._batches) == _MOST_CALLS_AT_ONCE:
            return []
        busy = {call.joiner for call in self._batches}
        waiting = [call for task in self._flights for call in task.calls if not call.is_started]
        first = min((call for call in waiting if call.joiner not in busy), key=lambda call: call.order, default=None)
        if first is None or first.joiner is None:
            return [first] if first else []
        alike = [first, *(c for c in waiting if c is not first and (c.joiner, c.key) == (first.joiner, first.key))]
        chosen = {alike[place] for place in first.joiner.group([call.feed for call in alike])}
        return [call for call in waiting if call in chosen]

    def _start(self, calls: Sequence[Call]) -> None:
        for call in calls:
            call.is_started = True
        self._batches[calls[0]] = time.monotonic()
        if len(calls) > 1:
            self._link.tally.add_merged_call(len(calls))
        self._executor.submit(self._run, calls)

    def _run(self, calls: Sequence[Call]) -> None:
        outcomes = run_calls(calls)
        with self._news:
            for call, outcome in zip(calls, outcomes, strict=True):
                call.outcome = outcome
            del self._batches[calls[0]]
            if self._last_task and self._last_task.has_turn:
                self._last_task.wake_threads()
            self._news.notify()

    def _admit(self, number: int, request: Request) -> None:
        task = Task(number, self._mutex, self._news)
        flight = self._flights[task] = _Flight(Cancellation(self._link.are_cancelled))
        flight.cancellation.watch([number])

        def work() -> None:
            try:
                flight.outcome = self._answer(number, request)
            except BaseException as error:  # Such as `Cancelled`. It is the request's answer.
                flight.outcome = error
            task.is_answered = True

        self._give_turn(task, work)

    def _give_turn(self, task: Task, work: Callable[[], None] | None) -> None:
        self._swap_in(task)
        with self._news:
            task.has_turn = True
            task.wake_threads()
        if work:
            task.start(work)
        self._wait_for_end_of_turn(task)
        if task.is_answered:
            self._land(task)

    def _wait_for_end_of_turn(self, task: Task) -> None:
        def may_end() -> bool:
            return task.is_answered or (task.is_quiet and bool(task.calls))

        while True:
            with self._news:
                if self._news.wait_for(may_end, _PATIENCE_SECONDS):
                    task.has_turn = task.is_answered
                    return
                calls = [call for call in task.calls if not call.is_started]
            for call in calls:
                task.has_busy_threads = True
                self._start([call])
            task.pass_on_thread_error(_SECONDS_TO_READ)

    def _land(self, task: Task) -> None:
        flight = self._flights[task]
        self._link.answer(task.number, flight.spoilt_by or flight.outcome)
        may_go_on = flight.calls_from_threads or isinstance(flight.outcome, BaseException)
        with _stopped_at_next_module(task), self._news:
            for call in task.calls:
                call.outcome, call.is_started = SystemExit(), True
            task.keeps_turn = True
            task.wake_threads()
            self._news.wait_for(lambda: task.is_quiet, _SECONDS_TO_STOP if may_go_on else _PATIENCE_SECONDS)
            task.is_over = True
            task.wake_threads()
        del self._flights[task]
        if self._is_first_request and not self._flights:
            self._renew_state()  # With what only the first call sets up.
        self._is_first_request = False

    def _renew_state(self) -> None:
        self._state = self._read_state() if self._most_in_flight > 1 else None
        if self._state and self._state.obstacle:
            self._stop_interleaving(self._state.obstacle)

    def _swap_in(self, task: Task) -> None:
        last, self._last_task = self._last_task, task
        if self._state is None or last is task:
            return
        changes, flight = self._state.take_changes(), self._flights[task]
        if last in self._flights:
            self._flights[last].changes, self._flights[last].random_state = changes, RandomState()
        if reason := self._state.written_in_place():
            for other in self._flights.values() if task.has_begun or len(self._flights) > 1 else ():
                other.spoilt_by = RuntimeError(f"send this request again: while it ran, {reason}")
            self._stop_interleaving(reason)
            return
        self._state.apply(flight.changes)
        if flight.random_state:
            flight.random_state.restore()

    def _stop_interleaving(self, reason: str) -> None:
        self._most_in_flight, self._state = 1, None
        self._link.log_warning(f"from now on, requests run one after the other: {reason}")


@contextlib.contextmanager
def _stopped_at_next_module(task: Task) -> Iterator[None]:
    def stop(*_: object) -> None:
        if current_task() is task:
            raise SystemExit  # The one exception that ends a thread quietly.

    with torch.nn.modules.module.register_module_forward_pre_hook(stop):
        yield
