"""Runs in Triton's own Python process, for a glue whose requests join and leave while others run.

`execute` only hands requests on. They are answered later, from a thread, through their response senders.
"""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from ...relay.exchange import as_error, respond
from ...relay.relay import Relay, as_request
from ...relay.supervisor import WorkerLostError
from ...values.messages import Ask, Failure, Request
from ...values.wire import Arrays
from ..tally import Series

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


@dataclass
class _Open:
    """A request that has not had its last response."""

    request: Request
    sender: Any
    last_sign: float = 0
    """When it was handed on, or sent its latest response."""
    has_responded: bool = False


class InterleavingRelay(Relay):
    """Past `most_open` requests, `execute` waits, and so the rest stay in Triton's queue."""

    def __init__(self, folder: Path, config: dict[str, Any], most_open: int) -> None:
        self._streams = config.get("model_transaction_policy", {}).get("decoupled", False)
        self._most_open = most_open
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._suspects: collections.deque[_Open] = collections.deque()
        """They were open when the worker was lost. Alone, each shows whether it was the cause."""
        self._is_recovering = self._is_stopped = False
        self._changed = threading.Condition()
        super().__init__(folder, config)
        self._services |= {
            Ask.ANSWER: self._answer,
            Ask.ARE_CANCELLED: lambda numbers: all(self._open[number].sender.is_cancelled() for number in numbers),
            Ask.SEND_RESPONSE: self._send_response,
        }
        self._thread = threading.Thread(target=self._serve_until_stopped, daemon=True)
        self._thread.start()

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            opened = _Open(as_request(request), request.get_response_sender())
            with self._changed:
                self._changed.wait_for(lambda: len(self._open) < self._most_open and not self._is_recovering)
                if not (self._open or self._worker.is_alive):
                    self._replace_worker("the process of the model's code has ended")
                self._hand_on(opened)

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        self._thread.join()
        super().stop()

    def _hand_on(self, opened: _Open) -> None:
        self._open[number := next(self._numbers)] = opened
        opened.last_sign = time.monotonic()
        self._changed.notify_all()
        with contextlib.suppress(OSError):  # The thread notices that the worker is lost.
            self._worker.hand_on(number, opened.request)

    def _serve_until_stopped(self) -> None:
        while True:
            with self._changed:
                if self._suspects:
                    self._hand_on(self._suspects.popleft())
                elif self._is_recovering:
                    self._is_recovering = False
                    self._changed.notify_all()
                self._changed.wait_for(lambda: self._open or self._is_stopped)
            if not self._open:
                return
            try:
                self._serve_open_requests()
            except WorkerLostError as error:
                self._recover(error)

    def _serve_open_requests(self) -> None:
        """Without the lock, which `execute` holds while it writes to a worker that may hang."""
        self._worker.wait_until_loaded(self._services)
        loaded = time.monotonic()
        while opened := list(self._open.values()):
            if time.monotonic() > max(loaded, min(each.last_sign for each in opened)) + self._seconds:
                raise self._worker.end_as_hung(self._seconds)
            self._worker.serve_next(self._services)

    def _recover(self, error: WorkerLostError) -> None:
        with self._changed:
            self._replace_worker(error)
            lost, self._open, self._is_recovering = list(self._open.values()), {}, True
            for opened in lost:
                if len(lost) == 1 or opened.has_responded:
                    self._close(opened, Failure.of(error))
                else:
                    self._suspects.append(opened)

    def _send_response(self, number: int, response: Arrays) -> bool:
        opened = self._open[number]
        opened.sender.send(respond(response))
        opened.has_responded, opened.last_sign = True, time.monotonic()
        return not opened.sender.is_cancelled()

    def _answer(self, number: int, outcome: Arrays | Failure, counts: dict[Series, int]) -> None:
        self._metrics.add(counts)
        self._close(self._open.pop(number), outcome)
        with self._changed:
            self._changed.notify_all()

    def _close(self, opened: _Open, outcome: Arrays | Failure) -> None:
        if isinstance(outcome, Failure):
            opened.sender.send(pb_utils.InferenceResponse(error=as_error(outcome)), _FINAL)
        else:
            opened.sender.send(None if self._streams else respond(outcome), _FINAL)
