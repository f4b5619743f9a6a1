"""What Triton's Python process and the worker say to each other. The two may have different versions of NumPy."""

import io
import pickle
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ..worker.cancellation import Cancelled
from .named import Named
from .refusal import RefusedError
from .wire import Array, Arrays

BFLOAT16 = np.dtype("V2")
"""NumPy has no bfloat16, so it travels as two bytes."""


class Ask(Named):
    """What the worker wants. Only those that have a result are replied to."""

    CALL_MODEL = "call a model"
    ARE_CANCELLED = "are they cancelled"
    SEND_RESPONSE = "send a response of a stream"
    LOG_WARNING = "log a warning"
    FINISH = "finish a batch"
    ANSWER = "answer one of the requests in flight"


class Fault(Named):
    """Why a request has no answer. Each is the name of one of Triton's error codes."""

    REFUSED = "INVALID_ARG"
    CANCELLED = "CANCELLED"
    FAILED = "INTERNAL"


@dataclass(frozen=True)
class Request:
    """As the client sent it."""

    arrays: Arrays
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Failure:
    """An exception, without the classes that only the worker can import."""

    fault: Fault
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Cancelled):
            return cls(Fault.CANCELLED, "the request was cancelled")
        is_refusal = isinstance(error, RefusedError)
        message = str(error) if is_refusal else f"{type(error).__name__}: {error}"
        return cls(Fault.REFUSED if is_refusal else Fault.FAILED, message.encode(errors="replace").decode())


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


def send(connection: Connection, message: Any) -> None:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5).dump(message)
    connection.send_bytes(buffer.getbuffer())


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())
