"""Reads the bodies of requests, and writes those of responses."""

import codecs
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

import orjson
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from .errors import ApiError
from .models import Form, Tensor

Part = str | bytes
"""A field of a form: text, or the content of an uploaded file."""

_MAX_FORM_PARTS = 4096
_ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_object(request: Request) -> dict[str, Any]:
    """Parses the body as a JSON object, whatever its Content-Type, which `curl -d` gets wrong."""
    try:
        body = orjson.loads((await request.body()).removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return body


async def read_form(request: Request) -> dict[str, list[Part]]:
    """Parses a multipart body. A name can occur several times."""
    parts: dict[str, list[Part]] = {}
    size = len(await request.body())
    async with request.form(max_files=_MAX_FORM_PARTS, max_fields=_MAX_FORM_PARTS, max_part_size=size) as form:
        for name, part in form.multi_items():
            parts.setdefault(name, []).append(await part.read() if isinstance(part, UploadFile) else part)
    return parts


def form_value(name: str, parts: list[Part], tensor: Tensor | None) -> Any:
    """Gives the JSON value that a form's field stands for. Texts and files come one a part; the rest is JSON."""
    takes_strings = tensor is not None and tensor.form in (Form.TEXT, Form.FILE)
    if tensor is not None and takes_strings and tensor.shape:
        rows: list[Any] = parts
        for _ in tensor.shape[1:]:
            rows = [[row] for row in rows]
        return rows
    if len(parts) > 1:
        raise ApiError(f"{name[:200]!r} is given {len(parts)} times, and takes one value.", name[:200])
    if takes_strings:
        return parts[0]
    try:
        return orjson.loads(parts[0])
    except orjson.JSONDecodeError:
        return parts[0]


def json_response(content: Any) -> Response:
    return Response(_dumps(content), media_type="application/json")


def error_response(error: ApiError) -> Response:
    return Response(_dumps(error.body()), error.status, _ERROR_HEADERS.get(error.status), "application/json")


async def event_stream(events: AsyncIterator[Any]) -> Response:
    """Sends server-sent events. It waits for the first, so that a refusal still gets its HTTP status."""
    first = await anext(events, None)

    async def lines() -> AsyncIterator[bytes]:
        try:
            if first is not None:
                yield _event(first)
            async for event in events:
                yield _event(event)
        except ApiError as error:
            yield _event(error.body())
        else:
            yield b"data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")


def _event(content: Any) -> bytes:
    return b"data: " + _dumps(content) + b"\n\n"


def _dumps(content: Any) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
