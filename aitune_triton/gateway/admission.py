"""What every request passes before its route: the API key and the limits. It also stops work whose client has left."""

import asyncio
import hmac
from collections.abc import Callable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .bodies import error_response
from .errors import ApiError

MAX_HELD_BYTES = 512 << 20
"""Of all the requests in flight, unless that is less than two of the largest bodies."""

_MAX_UPLOAD_PAUSE_SECONDS = 60


class _ClientLeftError(Exception):
    """The connection closed before the body was complete."""


class Admission:
    """ASGI middleware. The paths for which `is_public` holds need no key.

    A route that expands its request says so with `request.state.hold(size)`, which refuses it if memory is short.
    """

    def __init__(
        self, app: ASGIApp, api_key: str | None, max_body_bytes: int, is_public: Callable[[str], bool]
    ) -> None:
        self._app = app
        self._api_key = api_key
        self._max_body_bytes = max_body_bytes
        self._is_public = is_public
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, held = Headers(scope=scope), 0

        def hold(size: int) -> None:
            nonlocal held
            if self._held_bytes + size > max(MAX_HELD_BYTES, 2 * self._max_body_bytes):
                raise ApiError("The gateway is overloaded. Try again later.", status=HTTPStatus.SERVICE_UNAVAILABLE)
            held += size
            self._held_bytes += size

        scope["state"]["hold"] = hold
        try:
            if not self._is_public(scope["path"]):
                self._check_key(headers)
            self._check_size(int(headers.get("content-length", 0)))
            body = await self._read_body(receive, hold)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        except _ClientLeftError:
            pass
        else:
            await self._answer_unless_client_leaves(scope, body, receive, send)
        finally:
            self._held_bytes -= held

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()):
            message = "The API key is missing or wrong. Send it as the header `Authorization: Bearer KEY`."
            raise ApiError(message, status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            message = f"The body is over the limit of {self._max_body_bytes >> 20} MiB."
            raise ApiError(message, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _read_body(self, receive: Receive, hold: Callable[[int], None]) -> bytes:
        """Counts bytes as they arrive, as a client need not say how many there will be."""
        body, has_more = bytearray(), True
        while has_more:
            try:
                message = await asyncio.wait_for(receive(), _MAX_UPLOAD_PAUSE_SECONDS)
            except asyncio.TimeoutError:
                raise ApiError("The rest of the body did not arrive.", status=HTTPStatus.REQUEST_TIMEOUT) from None
            if message["type"] == "http.disconnect":
                raise _ClientLeftError
            chunk, has_more = message.get("body", b""), message.get("more_body", False)
            self._check_size(len(body) + len(chunk))
            hold(len(chunk))
            body += chunk
        return bytes(body)

    async def _answer_unless_client_leaves(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.ensure_future(self._app(scope, unread.get, send))
        # With the body read, all that can still come is the end of the connection, or of the response.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
