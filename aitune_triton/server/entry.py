"""An entry model on a live server, as a client sees it."""

import queue
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tritonclient.grpc as triton

from ..records.stored_calls import SEED
from ..runtime.specs import Interface
from ..runtime.values.dtypes import DTYPES, dtype_name
from ..runtime.values.streams import joined, responses_in
from ..runtime.values.wire import Arrays, to_wire

_REQUEST_SECONDS = 1800
# The name of an exception, as the worker reports one, or the words of Triton's Python backend.
_CRASH = re.compile(r"^\w+: |Failed to process the request|[Ss]tub process")


@dataclass(frozen=True)
class Entry:
    """Sends requests in the shapes that Python sees."""

    url: str
    name: str
    version: int
    interface: Interface
    models: tuple[str, ...]
    """Itself and its parts."""

    def connect(self) -> Any:
        return triton.InferenceServerClient(self.url)

    def send(self, client: Any, request: Arrays) -> Arrays:
        """Sends a request, or a whole sequence. All the responses of a stream or a sequence make one answer."""
        if self.interface.has_sequences:
            return joined(filter(None, self.sequence(client, responses_in(request))))
        if self.interface.streams:
            return joined(self.stream(request))
        call = {"parameters": self._parameters(), "client_timeout": _REQUEST_SECONDS}
        return _outputs_of(client.infer(self.name, self._inputs(request), str(self.version), **call))

    def sequence(self, client: Any, requests: Sequence[Arrays]) -> Iterator[Arrays]:
        """Sends requests as one new sequence, and yields their answers."""
        call = {"parameters": self._parameters(), "client_timeout": _REQUEST_SECONDS, "sequence_id": uuid.uuid4().hex}
        for place, request in enumerate(requests, 1):
            flags = {"sequence_start": place == 1, "sequence_end": place == len(requests)}
            yield _outputs_of(client.infer(self.name, self._inputs(request), str(self.version), **call, **flags))

    def stream(self, request: Arrays) -> Iterator[Arrays]:
        """Yields the responses as they arrive. It opens its own connection, as one holds only one stream."""
        arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        client = self.connect()
        client.start_stream(lambda result, error: arrived.put(error or result), stream_timeout=_REQUEST_SECONDS)
        is_over = False
        try:
            call = {"parameters": self._parameters(), "enable_empty_final_response": True}
            client.async_stream_infer(self.name, self._inputs(request), str(self.version), **call)
            while not isinstance(reply := arrived.get(), Exception):
                if outputs := _outputs_of(reply):
                    yield outputs
                if is_over := reply.get_response().parameters["triton_final_response"].bool_param:
                    return
            raise reply
        finally:
            # Triton can leak a request that is cancelled just as it ends, and then waits for it when it stops.
            client.stop_stream(cancel_requests=not is_over)
            client.close()

    def _inputs(self, request: Arrays) -> list[Any]:
        return [
            triton.InferInput(name, list(array.shape), DTYPES[dtype_name(array.dtype)].wire).set_data_from_numpy(array)
            for name, array in to_wire(request, self.interface.max_batch_size > 0).items()
        ]

    def _parameters(self) -> dict[str, int] | None:
        return {"seed": SEED} if self.interface.seeded else None

    def statistics(self, client: Any) -> dict[str, Any]:
        """Returns Triton's running totals for the entry and its parts, by model."""
        return {
            model.name: model
            for model in client.get_inference_statistics().model_stats
            if model.name in self.models and (model.name != self.name or model.version == str(self.version))
        }


def is_refusal(error: Any) -> bool:
    """Tells a refused request from a crash. A stream's errors have no status, so there the message decides."""
    if error.status() is not None:
        return bool(error.status() == "StatusCode.INVALID_ARGUMENT")
    return not _CRASH.search(error.message())


def _outputs_of(reply: Any) -> Arrays:
    return {output.name: reply.as_numpy(output.name) for output in reply.get_response().outputs}
