"""The worker's side of its connection to the relay."""

import itertools
import queue
import socket
import threading
from collections.abc import Sequence
from typing import Any

from ..values.messages import Failure, ToRelay, encode
from ..values.refusal import RefusedError
from ..values.wire import Arrays
from .tally import Tally


class RelayLink:
    """Sends messages from any thread. Requests are named by their slots."""

    def __init__(self, connection: socket.socket) -> None:
        self.tally = Tally()
        self._connection = connection
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._replies: dict[int, queue.SimpleQueue[Arrays | Failure]] = {}

    def call_model(self, name: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        """Calls another model of the same Triton, and waits for its answer."""
        number = next(self._numbers)
        reply = self._replies[number] = queue.SimpleQueue()
        self._send(ToRelay.CALL_MODEL, number, name, inputs, outputs)
        outcome = reply.get()
        if isinstance(outcome, Failure):
            raise RuntimeError(f"model {name!r} failed: {outcome.message}")
        return outcome

    def on_model_answered(self, number: int, outcome: Arrays | Failure) -> None:
        self._replies.pop(number).put(outcome)

    def report_loaded(self, error: Exception | None) -> None:
        self._send(ToRelay.LOADED, error and Failure.of(error))

    def send_response(self, slot: int, response: Arrays) -> None:
        self._send(ToRelay.RESPONSE, slot, response)

    def answer(self, slot: int, outcome: Arrays | BaseException) -> None:
        if isinstance(outcome, RefusedError):
            self.tally.add_refusal(outcome)
        self._send(ToRelay.ANSWER, slot, Failure.of(outcome) if isinstance(outcome, BaseException) else outcome)

    def send_counts(self) -> None:
        if counts := self.tally.take():
            self._send(ToRelay.COUNTS, counts)

    def log_warning(self, text: str) -> None:
        self._send(ToRelay.WARNING, text)

    def ask_for_replacement(self) -> None:
        self._send(ToRelay.REPLACE_ME)

    def _send(self, *message: Any) -> None:
        frame = encode(message)
        with self._lock:
            self._connection.sendall(frame)
