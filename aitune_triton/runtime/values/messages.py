"""What the relay and the worker say to each other. The two may have different versions of NumPy."""

import io
import pickle
import socket
from dataclasses import dataclass
from typing import Any

import numpy as np

from .named import Named
from .refusal import RefusedError
from .wire import Array, Arrays

BFLOAT16 = np.dtype("V2")
"""NumPy has no bfloat16, so it travels as two bytes."""

_HEADER_BYTES = 8


class ToWorker(Named):
    """The first item of a message from the relay."""

    REQUEST = "a request"
    CANCEL = "stop the request in this slot, and give it this failure"
    END_SEQUENCE = "forget this sequence, whose state has moved on though its client was told of a failure"
    MODEL_ANSWERED = "the outcome of a call of another model"


class ToRelay(Named):
    """The first item of a message from the worker."""

    LOADED = "loading has ended, with this failure or none"
    RESPONSE = "a response of a stream"
    ANSWER = "the outcome of a request"
    CALL_MODEL = "call another model"
    WARNING = "log a warning"
    COUNTS = "add these to the metrics"
    REPLACE_ME = "a request wrote into a weight, which only loading again can undo"


class Fault(Named):
    """Why a request has no answer. Each is the name of one of Triton's error codes."""

    REFUSED = "INVALID_ARG"
    CANCELLED = "CANCELLED"
    OVERLOADED = "UNAVAILABLE"
    FAILED = "INTERNAL"


@dataclass(frozen=True)
class SequencePlace:
    """A request's place in a sequence."""

    id: int | str
    is_first: bool
    is_last: bool
    start_number: int | None = 0
    """Numbers the start that it follows, as an id can be used again. None if that is not known."""


@dataclass(frozen=True)
class Request:
    """A request as the client sent it."""

    arrays: Arrays
    parameters: dict[str, Any]
    slot: int = 0
    """Names it between the relay and the worker, until it is answered."""
    runs_alone: bool = False
    """It is not batched with others, as it shared a call that failed."""
    sequence: SequencePlace | None = None


@dataclass(frozen=True)
class Failure:
    """An exception, without the classes that only the worker can import."""

    fault: Fault
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Stopped):
            return error.failure
        if isinstance(error, SystemExit):
            return cls(Fault.FAILED, f"RuntimeError: the model's code called sys.exit({error.code!r})")
        is_refusal = isinstance(error, RefusedError)
        message = str(error) if is_refusal else f"{type(error).__name__}: {error}"
        return cls(Fault.REFUSED if is_refusal else Fault.FAILED, message.encode(errors="replace").decode())


CANCELLED = Failure(Fault.CANCELLED, "the request was cancelled")


def past_time_limit(seconds: float) -> Failure:
    return Failure(Fault.FAILED, f"TimeoutError: the model's code ran past its time limit of {seconds:g} s")


class Stopped(BaseException):
    """Ends a request from outside its code. It is no `Exception`, so that the user's own handlers let it pass."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class _Pickler(pickle.Pickler):
    """Stores an array by its content: NumPy's own pickles name modules that moved between its versions."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return NotImplemented
        if value.dtype == object:
            return _array_of_bytes, (value.tolist(), value.shape)
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return _array_of_numbers, (pickle.PickleBuffer(content), value.dtype.str, value.shape)  # type: ignore[arg-type]


def _array_of_bytes(rows: Any, shape: tuple[int, ...]) -> Array:
    return np.array(rows, object).reshape(shape)


def _array_of_numbers(content: bytes | bytearray, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(content if isinstance(content, bytearray) else bytearray(content), dtype).reshape(shape)


def encode(message: Any) -> memoryview:
    """Returns a message as it travels: its length, and then its pickle."""
    buffer = io.BytesIO()
    buffer.write(bytes(_HEADER_BYTES))
    _Pickler(buffer, protocol=5).dump(message)
    frame = buffer.getbuffer()
    frame[:_HEADER_BYTES] = (len(frame) - _HEADER_BYTES).to_bytes(_HEADER_BYTES, "little")
    return frame


def decode(frame: bytes) -> Any:
    return pickle.loads(frame[_HEADER_BYTES:])


def receive(connection: socket.socket) -> Any:
    """Waits for the next message. Raises `EOFError` or `ConnectionError` if the other side has ended."""
    return pickle.loads(_read(connection, int.from_bytes(_read(connection, _HEADER_BYTES), "little")))


def _read(connection: socket.socket, count: int) -> bytearray:
    content = bytearray(count)
    rest = memoryview(content)
    while rest:
        if not (received := connection.recv_into(rest, len(rest), socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[received:]
    return content
