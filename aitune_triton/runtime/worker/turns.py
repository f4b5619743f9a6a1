"""Carries out what the scheduler decides: gives requests their turns, and runs the batches that they wait in.

No two requests' Python ever runs at once, so each can have its own version of the model's state. There is no thread in
charge: whichever ends a turn or a batch hands on the next. A request that is alone never leaves its own thread.
"""

import collections
import contextvars
import decimal
import functools
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar, cast

import torch

from ..graphs.gpu_settings import require_working_gpu, set_up_request_thread
from ..graphs.guard import Tensors
from ..threads import current_owner, work_for
from ..values.board import Activity, Board
from ..values.messages import CANCELLED, Failure, Request, Stopped, past_time_limit
from ..values.wire import Arrays
from .handover import SpareThread, current_core
from .isolation import Isolation
from .relay_link import RelayLink
from .scheduler import Batch, Scheduler, State
from .tasks import GraphCall, RequestTask

T = TypeVar("T")
_SLICE_SECONDS = 0.01
"""A turn that has lasted this long passes at the next chance."""
_PATIENCE_SECONDS = 0.05
"""For a thread that still runs while another of the same request has stopped."""
_SECONDS_TO_WIND_DOWN = 5


class RequestHandler(Protocol):
    """What a Python model does in its role."""

    def read(self, request: Request) -> Request:
        """Checks a request from the wire, before it queues. It runs none of the user's code."""

    def choose(self, requests: Sequence[Request]) -> list[int]:
        """Returns the places of the queued requests that one run of the user's code answers, the first among them."""

    def answer(self, requests: Sequence[Request]) -> list[Arrays]: ...


class Turns:
    """Runs requests in turns. With `max_in_flight` of 1 they run one by one, in the thread that calls `serve`."""

    def __init__(self, link: RelayLink, board: Board, time_limit: float) -> None:
        self._link = link
        self._board = board
        self._time_limit = time_limit
        self._lock = threading.Lock()
        self._tasks_to_start: queue.SimpleQueue[RequestTask | None] = queue.SimpleQueue()
        """For the thread that calls `serve`, if requests run one by one."""
        self._spare_threads: collections.deque[SpareThread[RequestTask]] = collections.deque()
        """One for each request that may begin. Reusing a thread would pass on PyTorch's modes and `threading.local`."""
        self._core = current_core()
        """Where the last turn ended."""
        self._is_closed = threading.Event()

    def open(
        self,
        handler: RequestHandler,
        isolation: Isolation,
        max_in_flight: int,
        batch_requests: bool,
        max_held_bytes: int = sys.maxsize,
        cores: int = 1,
    ) -> None:
        """Gets ready for requests. The handler is made after this object, as its graphs are called through it."""
        self._handler = handler
        self._context_of_loading = contextvars.copy_context()
        self._isolation = isolation
        self._scheduler = Scheduler(max_in_flight, batch_requests, max_held_bytes, cores)
        self._batch_requests = batch_requests
        self._threads = max_in_flight if max_in_flight > 1 else 0
        self._first_threads = [SpareThread(self._run) for _ in range(self._threads)]
        self._spare_threads += self._first_threads

    def serve(self) -> None:
        """Runs requests until `close` is called."""
        if self._threads:
            while self._first_threads:
                self._first_threads.pop().start()
            self._is_closed.wait()
            return
        while task := self._tasks_to_start.get():
            self._run(task)

    def close(self) -> None:
        self._is_closed.set()
        self._tasks_to_start.put(None)
        for thread in list(self._spare_threads):
            thread.dismiss()

    @property
    def is_idle(self) -> bool:
        return not (self._scheduler.in_flight or self._scheduler.queued)

    @property
    def free_bytes(self) -> int:
        """What the requests in flight leave of their memory for caches."""
        return self._scheduler.free_bytes

    @property
    def has_company(self) -> bool:
        """Whether there is another request than the one that asks."""
        return len(self._scheduler.in_flight) > 1 or bool(self._scheduler.queued)

    def submit(self, request: Request) -> None:
        """Checks a request from the relay, and queues it for a turn."""
        try:
            request = self._handler.read(request)
        except Exception as error:  # It is the request's answer.
            self._link.answer(request.slot, error)
            return
        with self._lock:
            self._scheduler.submit(RequestTask([request], self._lock, self))
            self._advance()

    def cancel(self, slot: int, failure: Failure) -> None:
        """Drops a request that has not begun, and stops one that has at its next call of a module or response."""
        with self._lock:
            tasks = cast(list[RequestTask], [*self._scheduler.queued, *self._scheduler.in_flight])
            task = next((t for t in tasks if not t.is_answered and any(r.slot == slot for r in t.requests)), None)
            if task is None:
                return
            task.cancelled[slot] = failure
            if task.state is not State.QUEUED:
                return
            self._scheduler.finish(task)
        self._link.answer(slot, Stopped(failure))

    def tick(self) -> None:
        """Lets the scheduler act on the time that has passed."""
        with self._lock:
            self._advance()

    def raise_if_stopped(self) -> RequestTask | None:
        """Raises `Stopped` in a request that is cancelled, past its time limit or answered. Returns its task."""
        task = cast(RequestTask | None, current_owner())
        if task is None:
            return None
        task.helpers_use_model |= not task.is_in_first_thread
        if task.is_answered:
            raise Stopped(CANCELLED)
        if len(task.cancelled) == len(task.requests):
            failure = next(iter(task.cancelled.values()))
        elif task.own_seconds + time.monotonic() - task.turn_started_at > self._time_limit:
            failure = past_time_limit(self._time_limit)
        else:
            return task
        if task.may_raise_here:
            task.stop = Stopped(failure)
            raise task.stop
        return task

    def send_response(self, response: Arrays) -> None:
        """Sends one response of a stream. The time limit then starts anew."""
        task = self.raise_if_stopped()
        assert task is not None
        with self._lock:
            task.own_seconds = task.turn_started_at - time.monotonic()
            self._write_to_board(task)
        if response:
            self._link.send_response(task.requests[0].slot, response)
        self.pass_turn()

    def pass_turn(self) -> None:
        """Lets the other requests have their turns, if this one has had its share."""
        task = self.raise_if_stopped()
        if task is None or not self._scheduler.others_want_turn or self._must_keep_turn(task):
            return
        if time.monotonic() < task.turn_started_at + _SLICE_SECONDS:
            return
        with self._lock:
            turn = task.turns
            task.paused_threads += 1
            task.busy_threads -= 1
            self.on_thread_waiting(task)
            if not task.changed.wait_for(lambda: not _is_in_turn(task, turn), _PATIENCE_SECONDS):
                task.has_restless_helper = True
            task.changed.wait_for(lambda: task.state is State.RUNNING or task.is_over)
            task.paused_threads -= 1
            task.busy_threads += 1

    def call(
        self,
        runner: Callable[[Tensors], Tensors],
        feed: Tensors,
        prepare: Callable[[GraphCall], None] | None = None,
        cache_bytes: int = 0,
        is_chunk: bool = False,
    ) -> Tensors:
        """Calls a graph, while other requests have their turns. `prepare` makes the call one that can be batched.

        A call for a prompt, or for a chunk of one, gives the `cache_bytes` that the whole prompt will take.
        """
        task = self.raise_if_stopped()
        if task is None or self._must_keep_turn(task):
            return runner(feed)
        feed = self._isolation.with_own_memory(feed)
        call = GraphCall(task, feed=feed, made_at=time.monotonic(), run_unbatched=functools.partial(runner, feed))
        call.is_chunk = is_chunk
        if prepare and self.has_company and not task.requests[0].runs_alone:
            prepare(call)
        task.held_bytes = cache_bytes + sum(tensor.nbytes for tensor in feed.values())
        with self._lock:
            task.calls.append(call)
            task.busy_threads -= 1
            self.on_thread_waiting(task)
            self._wait_in(task, call)
            task.calls.remove(call)
            task.busy_threads += 1
        if isinstance(call.outcome, dict):
            return call.outcome
        if call.outcome is None:
            raise Stopped(CANCELLED)
        raise call.outcome

    def on_thread_waiting(self, task: RequestTask) -> None:
        """Ends a task's turn once none of its threads runs, and one of them waits for a graph or has paused."""
        if task.is_answered:
            task.changed.notify_all()
        elif task.state is State.RUNNING and task.is_quiet and (task.calls or task.paused_threads):
            task.own_seconds += time.monotonic() - task.turn_started_at
            task.has_restless_helper = False
            self._scheduler.end_turn(task)
            self._core = current_core()
            if task.paused_threads:
                self._scheduler.make_ready(task)
            self._write_to_board(task)
        self._advance()

    def on_thread_waking(self, task: RequestTask) -> None:
        """Puts a task in line for the turn, as one of its threads has come out of a wait."""
        self._scheduler.make_ready(task)
        self._advance()

    def _must_keep_turn(self, task: RequestTask) -> bool:
        """Tells whether no other request can run meanwhile, so that there is nothing to wait for."""
        return not self._threads or (task.has_restless_helper and task.busy_threads > 1)

    def _advance(self) -> None:
        """Hands on the turn and starts a batch, where the scheduler says so. The lock is held."""
        now = time.monotonic()
        task = cast(RequestTask | None, self._scheduler.next_in_line(now))
        if task and not self._isolation.switch_to(task):
            # The last task holds a lock, or has changed what cannot be set aside. Only it may run until that is over.
            holder = cast(RequestTask, self._isolation.occupant)
            task = holder if holder.state is State.READY else None
        if task:
            self._give_turn(task)
        if batch := self._scheduler.start_batch(now):
            calls = cast(list[GraphCall], batch.calls)
            calls[0].batch_to_run = batch
            for call in calls:
                self._write_to_board(cast(RequestTask, call.task))
            first = cast(RequestTask, calls[0].task)
            if self._scheduler.running or len(self._scheduler.batches) > 1:  # That core may be taken.
                first.changed.notify_all()
            else:
                first.changed.notify_all_on(self._core)

    def _give_turn(self, task: RequestTask) -> None:
        is_new = task.state is State.QUEUED
        if is_new and self._batch_requests:
            self._merge_into(task)
        self._scheduler.give_turn(task)
        task.turn_started_at = time.monotonic()
        self._write_to_board(task)
        if not is_new:
            task.changed.notify_all_on(self._core)
            return
        task.busy_threads = 1
        if self._threads:
            self._spare_threads.popleft().wake_on(self._core, task)
        else:
            self._tasks_to_start.put(task)

    def _merge_into(self, task: RequestTask) -> None:
        """Moves into a new task the queued requests that `batch_requests` lets it answer too."""
        queued = cast(list[RequestTask], list(self._scheduler.queued))
        for place in self._handler.choose([other.requests[0] for other in queued]):
            if queued[place] is not task:
                task.requests += queued[place].requests
                self._scheduler.finish(queued[place])
        if len(task.requests) > 1:
            self._link.tally.add_merged_call(len(task.requests))

    def _write_to_board(self, task: RequestTask) -> None:
        """Notes on the board what the task is doing."""
        if task.is_answered:  # Its slots may be another's by now.
            return
        runs_python = task.state is State.RUNNING
        since = task.turn_started_at if runs_python else time.monotonic()
        runs_graph = any(call.is_started and not call.is_done for call in task.calls)
        for request in task.requests:
            self._board[request.slot] = Activity(runs_python, runs_graph, since + self._time_limit - task.own_seconds)

    def _wait_in(self, task: RequestTask, call: GraphCall) -> None:
        """Waits until a graph's call is done and its task has the turn again. It may run the batch itself meanwhile."""
        while not (call.is_done and (task.state is State.RUNNING or task.is_over)):
            if batch := call.batch_to_run:
                call.batch_to_run = None
                self._run_batch(batch)
            elif task.is_answered and not call.is_started:
                return
            elif task.state is State.RUNNING:
                turn = task.turns
                if not task.changed.wait(_PATIENCE_SECONDS) and _is_in_turn(task, turn):
                    task.has_restless_helper = True
            else:
                task.changed.wait()

    def _run_batch(self, batch: Batch) -> None:
        """Runs a batch in this thread. The lock is let go meanwhile."""
        calls = cast(list[GraphCall], batch.calls)
        self._lock.release()
        try:
            outcomes = self._run_calls(calls, batch.is_in_a_lane)
        finally:
            self._lock.acquire()
        if outcomes is None:
            self._split(batch)
            return
        now = time.monotonic()
        self._scheduler.finish_batch(batch, now)
        for call, outcome in zip(calls, outcomes, strict=True):
            task = cast(RequestTask, call.task)
            call.outcome = outcome
            if task.state in (State.RUNNING, State.DONE):
                task.changed.notify_all()
            else:
                task.own_seconds += now - batch.started_at
            self._write_to_board(task)
        self._advance()

    def _split(self, batch: Batch) -> None:
        """Lets the calls of a failed batch run one by one. So none is charged the time of another."""
        self._scheduler.split_batch(batch)
        for call in batch.calls:
            task = cast(RequestTask, call.task)
            self._write_to_board(task)
            task.changed.notify_all()
        self._advance()

    def _run_calls(self, calls: Sequence[GraphCall], is_in_a_lane: bool) -> Sequence[Tensors | Exception] | None:
        """Returns each call's outputs or error, or None if they have failed as a batch."""
        batcher, feeds, start = calls[0].grouping, [call.feed for call in calls], time.monotonic()
        outcomes: Sequence[Tensors | Exception]
        if batcher is None or (len(calls) == 1 and not is_in_a_lane):
            outcomes = [_outcome_of(calls[0].run_unbatched)]
        else:
            # The mode of the request whose thread this is must not show in the others' outputs.
            with torch.inference_mode(False), torch.no_grad():
                together = _outcome_of(functools.partial(batcher.run, feeds, is_in_a_lane))
            if not isinstance(together, list):
                return None
            outcomes = together
        if len(calls) > 1:
            self._link.tally.add_merged_call(len(calls))
        if batcher:
            batcher.observe(feeds, start, is_in_a_lane)
        return outcomes

    def _add_spare_thread(self) -> None:
        """Starts a thread in place of one that ends. In another's turn, the two would keep taking the GIL from it."""
        if self._threads and not self._is_closed.is_set():
            thread = SpareThread(self._run)
            thread.start()
            self._spare_threads.append(thread)

    def _answer_in_own_context(self, task: RequestTask) -> list[Arrays]:
        decimal.setcontext(decimal.getcontext().copy())  # Unlike other context variables, it is changed in place.
        return self._handler.answer(task.requests)

    def _run(self, task: RequestTask) -> None:
        """Runs one task in this thread, sends its answer, and undoes its changes to the model."""
        task.begin()
        set_up_request_thread()
        outcome: list[Arrays] | BaseException
        try:
            outcome = self._context_of_loading.copy().run(self._answer_in_own_context, task)
        except BaseException as error:  # It is the request's answer.
            outcome = error
        work_for(None)
        with self._lock:
            task.is_answered = True
            for request in task.requests:
                self._board[request.slot] = Activity()
        self._answer(task, task.stop or outcome)
        if isinstance(outcome, Exception):
            require_working_gpu()  # Its error ends the worker, and the relay gives the other requests to a new one.
        self._add_spare_thread()
        with self._lock:
            self._wind_down(task)
            if not self._isolation.leave():
                self._link.ask_for_replacement()  # The turn is never passed on, so nothing runs on the changed weights.
                return
            self._scheduler.finish(task)
            self._core = current_core()
            self._advance()

    def _answer(self, task: RequestTask, outcome: list[Arrays] | BaseException) -> None:
        """Sends each of a task's requests its outcome."""
        for place, request in enumerate(task.requests):
            if isinstance(outcome, list):
                self._link.answer(request.slot, outcome[place])
            elif request.slot in task.cancelled:
                self._link.answer(request.slot, Stopped(task.cancelled[request.slot]))
            elif len(task.requests) == 1:
                self._link.answer(request.slot, outcome)
            else:  # The error may belong to some of the merged requests only.
                with self._lock:
                    self._scheduler.submit(RequestTask([replace(request, runs_alone=True)], self._lock, self))

    def _wind_down(self, task: RequestTask) -> None:
        """Waits for the threads that an answered request has left running. They stop at their next call of a module."""
        task.busy_threads -= 1
        if task.helpers:
            task.changed.notify_all()
            seconds = _SECONDS_TO_WIND_DOWN if task.helpers_use_model else _PATIENCE_SECONDS
            task.changed.wait_for(lambda: task.is_quiet and not (task.calls or task.paused_threads), seconds)
        task.is_over = True
        task.changed.notify_all()


def _is_in_turn(task: RequestTask, turn: int) -> bool:
    return task.state is State.RUNNING and task.turns == turn and not task.is_answered


def _outcome_of(run: Callable[[], T]) -> T | Exception:
    try:
        return run()
    except Exception as error:  # It is raised in the thread that made the call.
        return error
