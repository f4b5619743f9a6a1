"""`/v1/audio/transcriptions`."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from tritonclient.utils import triton_to_np_dtype

from ..bodies import event_stream, form_value, is_form, json_response, read_form
from ..errors import ApiError
from ..json_values import Array
from .calls import ApiCall, one_text, take, take_choice, take_model

_DEFAULTS = {"temperature": 0, "timestamp_granularities[]": "segment", "prompt": ""}
_DECODERS = ThreadPoolExecutor(2, "audio")


async def transcriptions(request: Request) -> Response:
    parts = await read_form(request) if is_form(request) else {}
    files = parts.pop("file", [])
    if len(files) != 1 or not isinstance(files[0], bytes):
        raise ApiError("Upload one recording as the field 'file' of a multipart form.", "file")
    named = {"model": parts.pop("model")[-1]} if "model" in parts else {}
    model = await take_model(request.state.triton, named, "transcriptions")
    fields = {name: form_value(name, values, model.inputs.get(name)) for name, values in parts.items()}
    response_format = take_choice(fields, "response_format", ("json", "text"))
    is_streamed = take(fields, "stream", bool, False)
    call = ApiCall(request.state.triton, model, fields, _DEFAULTS)
    pieces = _transcribe(call, await _decode(request, files[0], model.sampling_rate))
    if is_streamed:
        return await event_stream(_events(pieces))
    text = "".join([piece async for piece in pieces])
    return PlainTextResponse(text) if response_format == "text" else json_response({"text": text})


async def _decode(request: Request, content: bytes, sampling_rate: int) -> Array:
    from ..audio import decode_audio  # An image that serves no audio does not have FFmpeg's libraries.

    samples = await asyncio.get_running_loop().run_in_executor(_DECODERS, decode_audio, content, sampling_rate)
    request.state.hold(samples.nbytes)
    return samples


async def _transcribe(call: ApiCall, samples: Array) -> AsyncIterator[str]:
    (tensor,) = call.roles.inputs
    audio = samples.astype(triton_to_np_dtype(tensor.datatype), copy=False)
    async for response in call.responses(audio if len(tensor.shape) == 1 else audio[None]):
        if piece := one_text(response, call.roles.output):
            yield piece


async def _events(pieces: AsyncIterator[str]) -> AsyncIterator[dict[str, Any]]:
    sent = []
    async for piece in pieces:
        sent.append(piece)
        yield {"type": "transcript.text.delta", "delta": piece}
    yield {"type": "transcript.text.done", "text": "".join(sent)}
