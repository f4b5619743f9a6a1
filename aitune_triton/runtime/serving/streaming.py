"""The glue of a `run` that yields: each value is sent at once, as one response of a stream."""

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch

from ..specs import Interface
from ..values.leaves import result_arrays
from ..values.limits import MOST_STREAM_BYTES
from ..values.refusal import RefusedError
from ..values.wire import Arrays, count_rows, request_from_wire, response_to_wire, size_in_bytes
from .cancellation import Cancellation, Cancelled
from .glue import Route, seed_of
from .merging import answer_alone
from .messages import Request
from .triton_link import TritonLink

_SECONDS_TO_STOP = 5


class Streamer:
    """Runs one stream at a time. The threads that a stream starts end with it."""

    def __init__(self, route: Route, interface: Interface, link: TritonLink) -> None:
        self._cancellation = Cancellation(link.are_cancelled)
        self._pipeline = route(self._check_cancellation)
        self._interface = interface
        self._link = link

    def execute(self, requests: Sequence[Request]) -> list[Arrays | BaseException]:
        return [self._outcome(place, request) for place, request in enumerate(requests)]

    def _outcome(self, place: int, request: Request) -> Arrays | BaseException:
        earlier = set(threading.enumerate())
        self._cancellation.watch([place])
        outcome: Arrays | BaseException
        try:
            outcome = answer_alone(request, functools.partial(self._stream, place))
        except Cancelled as cancelled:
            outcome = cancelled
        self._cancellation.watch(())
        if isinstance(outcome, BaseException):
            _stop_threads(set(threading.enumerate()) - earlier)
        return outcome

    def _stream(self, place: int, request: Request) -> Arrays:
        interface, sent = self._interface, 0
        arrays = request_from_wire(request.arrays, interface, request.parameters)

        def send(result: Any) -> None:
            nonlocal sent
            response = response_to_wire(result_arrays(result, interface.outputs), count_rows(arrays), interface)
            if (sent := sent + size_in_bytes(response)) > MOST_STREAM_BYTES:
                raise RefusedError(f"the stream is over its limit of {MOST_STREAM_BYTES >> 20} MiB")
            if response and not self._link.send_response(place, response):
                raise Cancelled

        self._pipeline.respond(self._pipeline.seeded_arguments(arrays, interface, seed_of(request, interface)), send)
        return {}

    def _check_cancellation(self) -> None:
        # If another thread stopped first, `run` would wait for it for ever.
        if threading.current_thread() is threading.main_thread():
            self._cancellation.check()


def _stop_threads(threads: set[threading.Thread]) -> None:
    """Each ends at its next call of a module."""

    def stop(*_: object) -> None:
        if threading.current_thread() in threads:
            raise SystemExit  # The one exception that ends a thread quietly.

    deadline = time.monotonic() + _SECONDS_TO_STOP
    with torch.nn.modules.module.register_module_forward_pre_hook(stop):
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
