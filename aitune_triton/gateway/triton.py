"""The gateway's connection to Triton."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from .errors import ApiError, shown
from .json_values import Arrays
from .messages import Parameters, infer_request, output_arrays
from .models import Model, model_of

_CONFIG_LIFETIME_SECONDS = 1
_QUESTION_SECONDS = 30
_MAX_NAME_LENGTH = 255
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # An error's message is metadata, and a model's can be long.
    ("grpc.max_metadata_size", 1 << 20),
]
# Without this, Triton reports the error of a stream as text, with no status.
_STATUS_ON_ERROR = [("triton_grpc_error", "true")]
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}


class TritonClient:
    """Finds and calls the models of one server. It must be made inside the event loop that uses it."""

    def __init__(self, url: str) -> None:
        self._channel = grpc.aio.insecure_channel(url, _CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._known: dict[str, tuple[Model, float]] = {}

    async def close(self) -> None:
        await self._channel.close()

    async def is_ready(self) -> bool:
        with _as_api_errors():
            reply = await self._stub.ServerReady(service_pb2.ServerReadyRequest(), timeout=_QUESTION_SECONDS)
        return bool(reply.ready)

    async def entries(self) -> list[Model]:
        """Lists the models that are ready, less the parts of other models."""
        with _as_api_errors():
            request = service_pb2.RepositoryIndexRequest(ready=True)
            index = await self._stub.RepositoryIndex(request, timeout=_QUESTION_SECONDS)
        names = sorted({model.name for model in index.models})
        entries = [name for name in names if not any(name.startswith(f"{other}__") for other in names)]
        return [model for name in entries if (model := await self._find(name))]

    async def model(self, name: str) -> Model:
        """Returns the model of that name, or else an error that lists those that there are."""
        if len(name) <= _MAX_NAME_LENGTH and (model := await self._find(name)):
            return model
        served = ", ".join(model.name for model in await self.entries()) or "none"
        message = f"There is no model {shown(name)}. The models here are: {served}."
        raise ApiError(message, "model", HTTPStatus.NOT_FOUND, "model_not_found")

    async def _find(self, name: str) -> Model | None:
        """Reads the config again every so often, as Triton may have been started again with other models."""
        if name in self._known and time.monotonic() < self._known[name][1]:
            return self._known[name][0]
        try:
            with _as_api_errors():
                request = service_pb2.ModelConfigRequest(name=name)
                reply = await self._stub.ModelConfig(request, timeout=_QUESTION_SECONDS)
        except ApiError as error:
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST):
                return None
            raise
        model = model_of(reply.config)
        self._known[name] = (model, time.monotonic() + _CONFIG_LIFETIME_SECONDS)
        return model

    async def infer(self, model: Model, arrays: Arrays, parameters: Parameters, version: str = "") -> Arrays:
        """Calls a model that does not stream. Cancelling the task cancels the request."""
        with _as_api_errors():
            response = await self._stub.ModelInfer(infer_request(model, arrays, parameters, version))
        return output_arrays(response, model)

    async def responses(
        self, model: Model, arrays: Arrays, parameters: Parameters, version: str = ""
    ) -> AsyncIterator[Arrays]:
        """Yields each response of a stream as it arrives, or the one response of any other model."""
        if not model.streams:
            yield await self.infer(model, arrays, parameters, version)
            return
        request = infer_request(model, arrays, parameters, version)
        call = self._stub.ModelStreamInfer(iter([request]), metadata=_STATUS_ON_ERROR)
        # A generator that is left in the middle is closed only when it is collected. The task's end is certain.
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: call.cancel())
        with _as_api_errors():
            async for reply in call:
                if reply.error_message:
                    raise ApiError(reply.error_message, status=HTTPStatus.INTERNAL_SERVER_ERROR)
                if reply.infer_response.outputs:
                    yield output_arrays(reply.infer_response, model)


@contextlib.contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        status = _STATUSES.get(error.code(), HTTPStatus.INTERNAL_SERVER_ERROR)
        raise ApiError(error.details() or error.code().name, status=status) from None
