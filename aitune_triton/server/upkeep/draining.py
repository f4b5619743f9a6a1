"""Stops Triton only when it has answered the requests that it had accepted.

On SIGTERM, Triton refuses new HTTP connections, waits for the open ones to close, and then stops all models at once.
That fails each request that is between two models, and an idle connection holds it up for nothing. So a connection of
our own keeps the models running until the work is done, and other idle ones are not waited for.
"""

import base64
import contextlib
import http.client
import json
import os
import signal
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from .processes import connections_by_port, cpu_seconds_of

PATIENCE_SECONDS = 30
"""For work whose end cannot be told, and for Triton to unload its models."""

LONGEST_SECONDS = 3600
TRITON_FLAG = f"--exit-timeout-secs={LONGEST_SECONDS + 2 * PATIENCE_SECONDS}"
"""Triton must not give up on our connection first."""

_QUIET_SECONDS, _QUIET_SHARE_OF_A_CORE = 1.0, 0.025


@dataclass(frozen=True)
class LastRequest:
    """A sample for one entry. It queues behind all that was accepted, so its answer shows that the queue is done."""

    path: str
    headers: dict[str, str]
    body_base64: str


@dataclass(frozen=True)
class DrainPlan:
    """How to tell that a repository has no more work."""

    last_requests: tuple[LastRequest, ...] = ()
    answers_in_order: bool = False
    """No request can outlast a later one, as a stream can, or one on another instance."""
    seconds: float = 0
    """The longest wait for the last requests."""

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "DrainPlan":
        stored = json.loads(text)
        return cls(**stored | {"last_requests": tuple(LastRequest(**request) for request in stored["last_requests"])})


@dataclass(frozen=True)
class Triton:
    """A server that leads its own process group."""

    process_id: int
    host: str
    http_port: int
    grpc_port: int
    is_running: Callable[[], bool]

    def connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection(self.host, self.http_port, timeout=5))

    def is_ready(self) -> bool:
        with self.connect() as connection:
            return _status(connection, "GET", "/v2/health/ready") == http.client.OK

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process_id, number)


def drain_and_stop(triton: Triton, plan: DrainPlan) -> bool:
    """Whether all that it had accepted was answered."""
    try:
        with triton.connect() as held:
            is_held = _status(held, "GET", "/v2/health/live") is not None
            triton.send(signal.SIGTERM)
            is_drained = not is_held or _drain(triton, plan, held)
        # Triton looks at its connections once a second.
        has_idle_clients = is_held and not _wait_for(lambda: not connections_by_port()[triton.http_port], 1)
        if is_drained and not has_idle_clients:
            _wait_for(lambda: not triton.is_running(), PATIENCE_SECONDS)
        return is_drained
    finally:
        if triton.is_running():
            triton.send(signal.SIGKILL)


def _drain(triton: Triton, plan: DrainPlan, held: http.client.HTTPConnection) -> bool:
    def clients() -> tuple[int, int]:
        connections = connections_by_port()
        return connections[triton.http_port] - 1, connections[triton.grpc_port]

    if clients() == (0, 0):
        return True
    deadline = time.monotonic() + plan.seconds
    statuses = {_send_last(held, request, deadline) for request in plan.last_requests}
    if None in statuses:
        return False
    if plan.answers_in_order and statuses == {http.client.OK}:
        return True
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (connected := clients()) != (0, 0):
        is_quiet = _is_quiet(triton)
        # Over gRPC, Triton itself waits for a request that only seems idle. Over HTTP, stopping would cut it off.
        if time.monotonic() > deadline or not triton.is_running() or (is_quiet and connected[0] <= 0):
            return is_quiet
    return True


def _send_last(held: http.client.HTTPConnection, request: LastRequest, deadline: float) -> int | None:
    """None if it is not answered in time."""
    while held.sock and (seconds := deadline - time.monotonic()) > 0:
        held.sock.settimeout(seconds)
        status = _status(held, "POST", request.path, base64.b64decode(request.body_base64), request.headers)
        if status != http.client.SERVICE_UNAVAILABLE:
            return status
        time.sleep(0.02)  # The queue is full.
    return None


def _is_quiet(triton: Triton) -> bool:
    before = cpu_seconds_of(triton.process_id)
    time.sleep(_QUIET_SECONDS)
    return cpu_seconds_of(triton.process_id) - before < _QUIET_SHARE_OF_A_CORE * _QUIET_SECONDS


def _status(
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    body: bytes | None = None,
    headers: dict[str, str] | None = None,
) -> int | None:
    try:
        connection.request(method, path, body, headers or {})
        reply = connection.getresponse()
        reply.read()
    except (OSError, http.client.HTTPException):
        return None
    return reply.status


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
