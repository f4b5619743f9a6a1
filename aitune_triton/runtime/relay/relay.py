"""Runs in Triton's own Python process, which has NumPy 1.x and an ASCII locale, and so only passes things on."""

import itertools
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from ..specs import TIME_LIMIT_PARAMETER
from ..values.messages import Ask, Failure, Fault, Request
from ..values.wire import Arrays
from ..worker.cancellation import Cancelled
from ..worker.tally import Metric
from .exchange import from_arrays, read_request, respond, to_arrays
from .metrics import Metrics
from .supervisor import Services, Worker, WorkerLostError

_SLOW_SECONDS = 0.02


class Relay:
    """Hands Triton's requests to the worker, and serves what the worker asks of Triton meanwhile."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._folder = folder
        self._seconds = float(config.get("parameters", {}).get(TIME_LIMIT_PARAMETER, {}).get("string_value", "inf"))
        self._requests: Sequence[Any] = ()
        self._was_slow = False
        self._worker = Worker(folder)
        self._metrics = Metrics(config["name"])
        self._services: Services = {
            Ask.FINISH: self._metrics.add,
            Ask.CALL_MODEL: _call_model,
            Ask.ARE_CANCELLED: lambda places: all(self._requests[place].is_cancelled() for place in places),
            Ask.LOG_WARNING: pb_utils.Logger.log_warn,
        }
        self._worker.wait_until_loaded(self._services)

    def execute(self, requests: Sequence[Any]) -> list[Any] | None:
        # Asking is a round trip to the server, worth it only if these may have waited behind slow work.
        is_wanted = [not (self._was_slow and request.is_cancelled()) for request in requests]
        wanted, start = list(itertools.compress(requests, is_wanted)), time.monotonic()
        outcomes = iter(self._outcomes(wanted) if wanted else ())
        self._was_slow = not all(is_wanted) or time.monotonic() > start + _SLOW_SECONDS
        return [respond(next(outcomes) if is_kept else Cancelled()) for is_kept in is_wanted]

    def stop(self) -> None:
        self._metrics.stop()
        self._worker.stop()

    def _replace_worker(self, reason: object) -> None:
        pb_utils.Logger.log_error(f"{reason}; it is started again")
        self._metrics.add({(Metric.LOST_WORKERS, ()): 1})
        self._worker.stop()
        self._worker = Worker(self._folder)

    def _outcomes(self, requests: Sequence[Any]) -> list[Arrays | Failure]:
        given = list(map(as_request, requests))
        self._requests = requests
        try:
            if not self._worker.is_alive:
                self._replace_worker("the process of the model's code has ended")
            self._worker.wait_until_loaded(self._services)
            return self._worker.execute(given, self._services, self._seconds)
        except WorkerLostError as error:
            self._replace_worker(error)
            if len(requests) == 1:
                return [Failure.of(error)]
        finally:
            self._requests = ()  # Triton frees them when `execute` returns.
        # Alone, each shows whether it was the cause.
        return [self._outcomes([request])[0] for request in requests]


def as_request(request: Any) -> Request:
    return Request(read_request(request), json.loads(request.parameters() or "{}"))


def _call_model(name: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays | Failure:
    response = pb_utils.InferenceRequest(
        model_name=name,
        model_version=1,
        inputs=from_arrays(inputs),
        requested_output_names=outputs,
        preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
    ).exec()
    if response.has_error():
        return Failure(Fault.FAILED, response.error().message())
    return to_arrays(response.output_tensors())
