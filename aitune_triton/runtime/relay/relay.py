"""Passes Triton's requests to the worker and its answers back, and replaces a worker that dies or hangs.

It runs in Triton's own Python process, which has NumPy 1.x and an ASCII locale, and so runs none of the user's code.
`execute` only accepts or refuses. Requests are answered later, in any order, from one thread.
"""

import os
import select
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from ..specs import MAX_QUEUE_PARAMETER, MAX_QUEUE_VARIABLE, SERVING_FILE, TIME_LIMIT_PARAMETER, Role, Serving
from ..values.messages import CANCELLED, Failure, Fault, ToRelay, ToWorker, past_time_limit
from ..values.storage import read_json
from ..values.wire import Arrays, size_in_bytes
from ..worker.tally import Metric, Series
from .admission import Admission, why_too_much_text
from .draining import DRAINING_VARIABLE, Draining
from .exchange import as_request, call_model, place_of, send_last, send_response
from .held_files import HeldFiles
from .metrics import Metrics
from .open_requests import OpenRequest, OpenRequests
from .sequence_starts import SequenceStarts
from .supervisor import WorkerLostError, WorkerProcess
from .tickets import TicketReturn, Tickets
from .unread_responses import MAX_UNREAD_BYTES, UnreadResponses

_TICK_SECONDS = 0.1
_MAX_FAILED_LOADS = 3
_GRACE_TO_LOAD_SECONDS = 10
_MAX_MODEL_CALLS = 8
_NOT_READ = Failure(
    Fault.OVERLOADED, f"the stream was ended, as clients have left {MAX_UNREAD_BYTES >> 20} MiB of responses unread"
)


class Relay:
    """One instance of a Python model."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        parameters = {name: value["string_value"] for name, value in config.get("parameters", {}).items()}
        self._serving = serving = read_json(folder / SERVING_FILE, Serving)
        self._time_limit = float(parameters.get(TIME_LIMIT_PARAMETER, "inf"))
        self._grace_seconds = min(max(self._time_limit / 2, 2), 30)
        given = os.environ.get(MAX_QUEUE_VARIABLE) or parameters.get(MAX_QUEUE_PARAMETER)
        max_queue = int(given) if given else None
        is_last_step = serving.role == Role.POSTPROCESS  # It finishes whatever the first step has accepted.
        self._admission = Admission(serving.slots, 0 if is_last_step else max_queue)
        self._draining = Draining(None if is_last_step else os.environ.get(DRAINING_VARIABLE))
        self._tickets = Tickets() if serving.role == Role.PREPROCESS else None
        self._ticket_return = TicketReturn() if is_last_step else None
        self._unread = UnreadResponses()
        self._starts = SequenceStarts()
        self._open = OpenRequests(serving.slots)
        self._lock = threading.RLock()
        self._copies_weights = self._is_stopping = False
        self._failed_loads = self._live_sequences = 0
        self._load_seconds = self._last_progress_at = 0.0
        self._model_calls = ThreadPoolExecutor(_MAX_MODEL_CALLS)
        self._handlers: dict[ToRelay, Callable[..., None]] = {
            ToRelay.LOADED: self._on_loaded,
            ToRelay.RESPONSE: self._on_response,
            ToRelay.ANSWER: self._on_answer,
            ToRelay.CALL_MODEL: self._on_model_call,
            ToRelay.WARNING: pb_utils.Logger.log_warn,
            ToRelay.COUNTS: self._on_counts,
            ToRelay.REPLACE_ME: self._on_written_weights,
        }
        self._files = HeldFiles(folder)
        self._metrics = Metrics(config["name"])
        self._start_worker()
        try:
            while not self._worker.is_loaded:
                self._handle_next_message()
        except WorkerLostError:
            self._release()
            raise
        self._thread = threading.Thread(target=self._serve_until_stopped, daemon=True)
        self._thread.start()

    def execute(self, requests: Sequence[Any]) -> None:
        """Accepts or refuses each of Triton's requests, and returns at once.

        The relay's own thread sends the answers.
        """
        for request in requests:
            sender = request.get_response_sender()
            try:
                failure = self._accept(request, sender)
            except Exception as error:  # Or Triton would fail all of them, the accepted ones too.
                traceback.print_exc()
                failure = Failure.of(error)
            if failure:
                send_last(sender, failure)

    def stop(self) -> None:
        """Answers the accepted requests, and then ends the worker."""
        self._is_stopping = True
        self._thread.join()
        self._release()

    def _release(self) -> None:
        self._metrics.stop()
        self._worker.close()
        self._files.release()
        self._draining.report_done()

    def _accept(self, given: Any, sender: Any) -> Failure | None:
        """Queues a request, or returns why it is refused."""
        place = self._starts.numbered(place_of(given)) if self._serving.interface.has_sequences else None
        request, now = as_request(given, place), time.monotonic()
        size = size_in_bytes(request.arrays)
        if not self._ticket_return and (reason := why_too_much_text(request.arrays, self._serving.interface.inputs)):
            self._count(Metric.REFUSALS, reason="interface")
            return Failure(Fault.REFUSED, reason)
        with self._lock:
            if self._draining.has_begun:
                return Failure(Fault.OVERLOADED, "the server is stopping; send the request to another")
            if not self._ticket_return and (reason := self._admission.why_refused(size, now)):
                return self._overloaded(reason)
            if not self._open:
                self._last_progress_at = now
            self._admission.enter(size, now)
            self._open.queued.append(OpenRequest(request, sender, size, now))
            self._fill_slots()
        return None

    def _overloaded(self, reason: str) -> Failure:
        self._count(Metric.REFUSALS, reason="overload")
        return Failure(Fault.OVERLOADED, f"the model is overloaded: {reason}; try again later")

    def _fill_slots(self) -> None:
        """Sends queued requests to the worker, for as long as it has free slots."""
        while opened := self._open.next_for_a_slot(reserved=len(self._tickets or ())):
            # Asking is a round trip to the server, worth it only for a request that has waited.
            if time.monotonic() > opened.accepted_at + _TICK_SECONDS and opened.sender.is_cancelled():
                self._close(opened, CANCELLED, was_served=False)
            else:
                self._open.give_slot(opened)
                self._worker.send(ToWorker.REQUEST, opened.request)

    def _close(self, opened: OpenRequest, outcome: Arrays | Failure, was_served: bool) -> Failure | None:
        """Sends a request's last response. Returns the failure that its client got, if any."""
        now = time.monotonic()
        if self._tickets is not None and isinstance(outcome, dict):
            outcome = self._tickets.issue(outcome, now)
            self._admission.enter(0, now)  # It counts until it has left the last step.
            was_served = False
        self._admission.leave(opened.size, now, was_served)
        if self._ticket_return:
            self._ticket_return.send_back(opened.request.arrays)
        ends_a_stream = self._serving.interface.streams and isinstance(outcome, dict)
        return send_last(opened.sender, None if ends_a_stream else outcome)

    def _serve_until_stopped(self) -> None:
        """Handles the worker's messages and keeps the time, in the relay's own thread."""
        try:
            next_tick = 0.0
            while self._open or not self._is_stopping:
                try:
                    self._handle_next_message()
                    if (now := time.monotonic()) >= next_tick:
                        next_tick = now + _TICK_SECONDS
                        self._tick(now)
                except WorkerLostError as error:
                    self._recover(error)
        except BaseException:  # With this thread gone, the model would stay ready and answer nothing.
            # Triton's logger only queues a message, which would be lost with the process.
            print(f"the relay has failed, and ends its process:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            os._exit(1)

    def _handle_next_message(self) -> None:
        """Waits a moment for a message from the worker, and hands it to its handler."""
        ready = dict(self._arrivals.poll(_TICK_SECONDS * 1000))
        if self._worker.connection.fileno() in ready:
            kind, *arguments = self._worker.receive()
            if kind != ToRelay.COUNTS:
                self._last_progress_at = time.monotonic()
            self._handlers[kind](*arguments)
        elif not ready and self._worker.has_ended:
            raise self._worker.lost()
        if self._tickets is not None and (not ready or self._tickets.socket.fileno() in ready):
            with self._lock:
                for _ in range(self._tickets.collect(now := time.monotonic())):
                    self._admission.leave(0, now, was_served=True)
                self._fill_slots()

    def _tick(self, now: float) -> None:
        """Drops the requests that nobody waits for, and looks for a worker that hangs."""
        with self._lock:
            while late := self._first_late_request(now):
                self._open.queued.remove(late)
                self._close(late, self._overloaded("the request waited too long for its turn"), was_served=False)
            if self._admission.is_empty and self._draining.has_begun:
                self._draining.report_done()
            waiting = [each for each in self._open.in_slots.values() if now > each.accepted_at + _TICK_SECONDS]
            is_idle = not self._open.at_work(self._worker.board, also_in_graphs=True)
            overdue = self._open.overdue(self._worker.board, now - self._grace_seconds)
        for opened in waiting:
            if opened.failure is None and opened.sender.is_cancelled():
                self._stop_request(opened, CANCELLED)
        if not self._worker.is_loaded:
            limit = max(self._time_limit, 3 * self._load_seconds + _GRACE_TO_LOAD_SECONDS)
            if now > self._worker.started_at + limit:
                raise WorkerLostError(f"the model did not load again within {limit:.0f} s")
        elif overdue or (waiting and is_idle and now > self._last_progress_at + self._time_limit + self._grace_seconds):
            raise _HungError(overdue, past_time_limit(self._time_limit))
        elif not is_idle:
            self._last_progress_at = now

    def _first_late_request(self, now: float) -> OpenRequest | None:
        """Returns the first queued request if it has waited too long.

        One of a sequence never has: those wait for each other, and leaving one out would change what follows.
        """
        first = self._open.queued[0] if self._open.queued else None
        if first and first.request.sequence is None and self._admission.has_waited_too_long(first.accepted_at, now):
            return first
        return None

    def _stop_request(self, opened: OpenRequest, failure: Failure) -> None:
        opened.failure = failure
        self._worker.send(ToWorker.CANCEL, opened.request.slot, failure)

    def _on_loaded(self, failure: Failure | None) -> None:
        if failure:
            raise WorkerLostError(f"the model did not load: {failure.message}")
        if self._files.rescue_replaced_weights():
            raise _ReplacedError("the repository was rebuilt while the model loaded")
        self._worker.is_loaded, self._failed_loads = True, 0
        self._load_seconds = self._load_seconds or time.monotonic() - self._worker.started_at

    def _on_response(self, slot: int, response: Arrays) -> None:
        opened = self._open.in_slots[slot]
        if opened.failure:
            return
        opened.has_responded = True
        if failure := send_response(opened.sender, response):
            self._stop_request(opened, failure)
        elif (largest := self._unread.note_sent(slot, size_in_bytes(response))) is not None:
            self._stop_request(self._open.in_slots[largest], _NOT_READ)

    def _on_answer(self, slot: int, outcome: Arrays | Failure) -> None:
        self._unread.forget(slot)
        with self._lock:
            opened = self._open.free_slot(slot)
            failure = self._close(opened, opened.failure or outcome, was_served=opened.failure is None)
            if failure and isinstance(outcome, dict) and opened.request.sequence:
                self._worker.send(ToWorker.END_SEQUENCE, opened.request.sequence.id)  # Before its next request.
            self._fill_slots()

    def _on_model_call(self, number: int, *arguments: Any) -> None:
        worker = self._worker
        self._model_calls.submit(lambda: worker.send(ToWorker.MODEL_ANSWERED, number, call_model(*arguments)))

    def _on_counts(self, counts: dict[Series, int]) -> None:
        self._metrics.add(counts)
        for (metric, labels), amount in counts.items():
            if metric == Metric.SEQUENCES:
                self._live_sequences += amount if dict(labels)["event"] == "started" else -amount

    def _on_written_weights(self) -> None:
        self._copies_weights = True
        raise _ReplacedError("a request wrote into a weight; from now on the worker keeps a copy of each, to undo that")

    def _count(self, metric: Metric, amount: int = 1, **labels: str) -> None:
        self._metrics.add({(metric, tuple(labels.items())): amount})

    def _start_worker(self) -> None:
        self._worker = WorkerProcess(self._files.folder, self._serving.slots, self._time_limit, self._copies_weights)
        self._arrivals = select.poll()
        self._arrivals.register(self._worker.connection, select.POLLIN)
        if self._tickets is not None:
            self._arrivals.register(self._tickets.socket, select.POLLIN)

    def _recover(self, error: WorkerLostError) -> None:
        """Replaces the worker. The request that caused its loss fails, and the others run again."""
        pb_utils.Logger.log_error(f"{error}; the worker is started again")
        self._count(Metric.LOST_WORKERS)
        if self._live_sequences:
            self._count(Metric.SEQUENCES, self._live_sequences, event="lost")
            self._live_sequences = 0
        self._worker.kill()
        self._files.rescue_replaced_weights()
        with self._lock:
            suspects = self._suspects(error)
            for slot in self._open.in_slots:
                self._unread.forget(slot)
            could_not_load = not (self._worker.is_loaded or isinstance(error, _ReplacedError))
            for opened in list(self._open.after_a_loss(suspects, all_fail=could_not_load)):
                failure = error.failure if isinstance(error, _HungError) and opened in suspects else Failure.of(error)
                self._close(opened, opened.failure or failure, was_served=False)
            self._failed_loads += could_not_load
            if self._failed_loads == _MAX_FAILED_LOADS:
                raise RuntimeError(f"the model failed to load {_MAX_FAILED_LOADS} times in a row") from error
            self._worker.close()
            self._start_worker()
            self._fill_slots()

    def _suspects(self, error: WorkerLostError) -> list[OpenRequest]:
        if isinstance(error, _HungError):
            return error.overdue
        if isinstance(error, _ReplacedError):
            return []
        # Only Python exits. A signal may also come from a graph, or from the kernel for its memory.
        return self._open.at_work(self._worker.board, also_in_graphs=self._worker.was_killed)


class _HungError(WorkerLostError):
    """Requests are well past their time limit, and their code does not come back to where it can be stopped."""

    def __init__(self, overdue: list[OpenRequest], failure: Failure) -> None:
        super().__init__("the process of the model's code hung, and was ended")
        self.overdue = overdue
        self.failure = failure


class _ReplacedError(WorkerLostError):
    """The worker is sound, but holds the wrong weights."""
