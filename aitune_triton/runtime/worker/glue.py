"""The glue model: runs the user's own code on a request, or on several if `batch_requests` allows that."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..pipeline import Pipeline
from ..specs import Interface
from ..values.leaves import result_arrays
from ..values.limits import MAX_STREAM_BYTES
from ..values.merging import in_pieces, merge, merge_key, split_rows
from ..values.messages import Request
from ..values.refusal import RefusedError
from ..values.wire import Arrays, count_rows, request_from_wire, response_to_wire, size_in_bytes
from .batch_costs import BatchCosts
from .seeds import seed_of
from .sequences import Sequences


class Glue:
    """Answers requests with the pipeline, whose tuned modules call their graphs."""

    def __init__(
        self,
        pipeline: Pipeline,
        interface: Interface,
        send_response: Callable[[Arrays], None],
        batch_requests: bool = False,
        sequences: Sequences | None = None,
    ) -> None:
        self._pipeline = pipeline
        self._interface = interface
        self._send_response = send_response
        self._batch_requests = batch_requests
        self._sequences = sequences
        self._costs = BatchCosts()

    def read(self, request: Request) -> Request:
        """Checks a request against the interface, and gives its arrays the shapes that Python sees."""
        arrays = request_from_wire(request.arrays, self._interface, request.parameters)
        return replace(request, arrays=arrays, runs_alone=request.runs_alone or self._has_own_seed(request))

    def choose(self, requests: Sequence[Request]) -> list[int]:
        if requests[0].runs_alone:
            return [0]
        key = merge_key(requests[0].arrays)
        alike = [n for n, request in enumerate(requests) if not request.runs_alone and merge_key(request.arrays) == key]
        shapes = [_rows_and_width(requests[place].arrays) for place in alike]
        groups = self._costs.cheapest_groups(shapes, self._interface.max_batch_size)
        return [alike[place] for place in next(group for group in groups if 0 in group)]

    def answer(self, requests: Sequence[Request]) -> list[Arrays]:
        """Runs the user's code once for these requests, and returns the answer of each."""
        first, rows = requests[0], [count_rows(request.arrays) for request in requests]
        if self._batch_requests and not self._has_own_seed(first):
            merged = merge([request.arrays for request in requests])
            answers = split_rows(in_pieces(self._answer_merged, merged, self._interface.max_batch_size), rows)
            return [response_to_wire(*pair, self._interface) for pair in zip(answers, rows, strict=True)]
        arguments = self._pipeline.seeded_arguments(first.arrays, self._interface, seed_of(first.parameters))
        place = first.sequence
        with self._sequences.resumed(place) if self._sequences and place else contextlib.nullcontext():
            if self._interface.streams:
                self._stream(arguments, rows[0])
                return [{}]
            return [response_to_wire(self._pipeline.answer_call(arguments, self._interface), rows[0], self._interface)]

    def _has_own_seed(self, request: Request) -> bool:
        return self._batch_requests and "seed" in request.parameters

    def _answer_merged(self, arrays: Arrays) -> Arrays:
        start, (rows, width) = time.monotonic(), _rows_and_width(arrays)
        answer = self._pipeline.answer(arrays, self._interface, seed_of({}))
        self._costs.observe(rows * width, time.monotonic() - start)
        return answer

    def _stream(self, arguments: dict[str, Any], rows: int) -> None:
        """Runs a `run` that yields, and sends each value as one response."""
        sent_bytes = 0

        def respond(result: Any) -> None:
            nonlocal sent_bytes
            response = response_to_wire(result_arrays(result, self._interface.outputs), rows, self._interface)
            sent_bytes += size_in_bytes(response)
            if sent_bytes > MAX_STREAM_BYTES:
                raise RefusedError(f"the stream is over its limit of {MAX_STREAM_BYTES >> 20} MiB")
            self._send_response(response)

        self._pipeline.respond(arguments, respond)


def _rows_and_width(arrays: Arrays) -> tuple[int, int]:
    """Takes the longest text for the length to which the user's code will pad."""
    texts = [array for array in arrays.values() if array.ndim and array.dtype == object]
    return count_rows(arrays), 1 + sum(max(map(len, array.flat), default=0) for array in texts)
