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
# Watching a connection takes a task, which would add to the latency of requests that are over before anyone leaves.
_UNWATCHED_SECONDS = 0.05


class _Client:
    """The connection of one request, whose task is cancelled when the client leaves, or stalls in its upload."""

    def __init__(self, receive: Receive) -> None:
        self.has_left = False
        self._receive = receive
        self._task = asyncio.current_task()
        self._loop = asyncio.get_running_loop()
        self._waiting: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def next_chunk(self) -> tuple[bytes, bool]:
        """Returns a piece of the body, and whether more follow."""
        self._waiting = self._loop.call_later(_MAX_UPLOAD_PAUSE_SECONDS, self._abandon)
        try:
            message = await self._receive()
        except asyncio.CancelledError:
            if not self.has_left:
                raise
            raise ApiError("The rest of the body did not arrive.", status=HTTPStatus.REQUEST_TIMEOUT) from None
        self._waiting.cancel()
        if message["type"] == "http.disconnect":
            self.has_left = True
            raise asyncio.CancelledError
        return message.get("body", b""), message.get("more_body", False)

    def watch(self) -> None:
        self._waiting = self._loop.call_later(_UNWATCHED_SECONDS, self._start_watching)

    def stop_watching(self) -> None:
        if self._waiting:
            self._waiting.cancel()

    def _start_watching(self) -> None:
        self._waiting = self._loop.create_task(self._abandon_on_disconnect())

    async def _abandon_on_disconnect(self) -> None:
        await self._receive()  # With the body read, nothing else can come.
        self._abandon()

    def _abandon(self) -> None:
        assert self._task is not None
        self.has_left = True
        self._task.cancel()


def _replay(body: bytes) -> Receive:
    """Gives a route the body that has been read, and after that nothing."""
    unread = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()

    return receive


class AdmissionMiddleware:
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
        """Checks an HTTP request's key and size, reads its whole body, and passes it on to the app.

        The body counts against the gateway's memory until the request ends. An `ApiError` becomes the response.
        """
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, client, held = Headers(scope=scope), _Client(receive), 0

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
            body = await self._read_body(client, hold)
            client.watch()
            await self._app(scope, _replay(body), send)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        except asyncio.CancelledError:
            if not client.has_left:
                raise
        finally:
            client.stop_watching()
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

    async def _read_body(self, client: _Client, hold: Callable[[int], None]) -> bytes:
        """Counts bytes as they arrive, as a client need not say how many there will be."""
        body, has_more = bytearray(), True
        while has_more:
            chunk, has_more = await client.next_chunk()
            self._check_size(len(body) + len(chunk))
            hold(len(chunk))
            body += chunk
        return bytes(body)
