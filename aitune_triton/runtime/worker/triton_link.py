"""The worker's way to Triton."""

import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from ..values.messages import Ask, Failure, receive, send
from ..values.refusal import RefusedError
from ..values.wire import Arrays
from .tally import Tally


class TritonLink:
    """Any thread of the user's code may use it. Requests are named by their place in the batch, or by number."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.tally = Tally()
        self._lock = threading.Lock()

    def call_model(self, name: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        reply: Arrays | Failure = self._ask(Ask.CALL_MODEL, name, inputs, outputs)
        if isinstance(reply, Failure):
            raise RuntimeError(f"model {name!r} failed: {reply.message}")
        return reply

    def are_cancelled(self, places: Sequence[int]) -> bool:
        return bool(self._ask(Ask.ARE_CANCELLED, places))

    def send_response(self, place: int, response: Arrays) -> bool:
        """Whether its client is still there."""
        return bool(self._ask(Ask.SEND_RESPONSE, place, response))

    def log_warning(self, text: str) -> None:
        with self._lock:
            send(self._connection, (Ask.LOG_WARNING, text))

    def finish(self, outcomes: Sequence[Arrays | BaseException]) -> None:
        sendable = list(map(self._counted, outcomes))
        with self._lock:
            send(self._connection, (Ask.FINISH, sendable, self.tally.take()))

    def answer(self, number: int, outcome: Arrays | BaseException) -> None:
        sendable = self._counted(outcome)
        with self._lock:
            send(self._connection, (Ask.ANSWER, number, sendable, self.tally.take()))

    def _counted(self, outcome: Arrays | BaseException) -> Arrays | Failure:
        if isinstance(outcome, RefusedError):
            self.tally.add_refusal(outcome)
        return Failure.of(outcome) if isinstance(outcome, BaseException) else outcome

    def _ask(self, *message: Any) -> Any:
        with self._lock:
            send(self._connection, message)
            return receive(self._connection)
