"""Answers with a `run` that yields: each value is sent at once, as one response of a stream."""

from collections.abc import Callable
from typing import Any

from ..pipeline import Pipeline
from ..specs import Interface
from ..values.leaves import result_arrays
from ..values.limits import MOST_STREAM_BYTES
from ..values.messages import Request
from ..values.refusal import RefusedError
from ..values.wire import Arrays, count_rows, request_from_wire, response_to_wire, size_in_bytes
from .glue import seed_of


def stream(pipeline: Pipeline, interface: Interface, send: Callable[[Arrays], None], request: Request) -> Arrays:
    """Returns the last response, which is empty."""
    arrays, sent = request_from_wire(request.arrays, interface, request.parameters), 0

    def respond(result: Any) -> None:
        nonlocal sent
        response = response_to_wire(result_arrays(result, interface.outputs), count_rows(arrays), interface)
        if (sent := sent + size_in_bytes(response)) > MOST_STREAM_BYTES:
            raise RefusedError(f"the stream is over its limit of {MOST_STREAM_BYTES >> 20} MiB")
        if response:
            send(response)

    pipeline.respond(pipeline.seeded_arguments(arrays, interface, seed_of(request, interface)), respond)
    return {}
