"""Stops Triton only when it has answered the requests that it had accepted.

On SIGTERM, Triton refuses new HTTP connections, waits for the open ones to close, and then stops all models at once.
That fails each request that is between two models, and an idle connection holds it up for nothing. So a connection of
our own keeps the models running until the work is done, and other idle ones are not waited for.

Our models say when that is. Each refuses new requests once the file that `DRAINING_VARIABLE` names exists, and holds a
shared lock on that file's folder until it has answered the rest.
"""

import contextlib
import fcntl
import http.client
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from .processes import connections_to, cpu_seconds_of

DRAINING_VARIABLE = "AITUNE_TRITON_DRAINING"

PATIENCE_SECONDS = 30
"""For work whose end cannot be told."""

LONGEST_SECONDS = 3600
TRITON_FLAG = f"--exit-timeout-secs={LONGEST_SECONDS + 2 * PATIENCE_SECONDS}"
"""Triton must not give up on our connection first."""

_UPLOAD_SECONDS = 2
"""For the requests that the gateway has accepted to reach Triton."""
_DELIVERY_SECONDS = 10
"""For answers to reach slow clients."""
_QUIET_SECONDS, _QUIET_SHARE_OF_A_CORE = 1.0, 0.025


@dataclass(frozen=True)
class DrainPlan:
    """How to tell that a repository has no more work."""

    all_models_drain: bool
    """Each says when it is done, which other people's models and those of formats 1 and 2 do not."""
    seconds: float
    """The longest wait for the work."""


class Front(Protocol):
    """The gateway in front of Triton."""

    def stop_accepting(self) -> None: ...

    def wait(self, seconds: float) -> bool: ...


@dataclass(frozen=True)
class TritonProcess:
    """A server that leads its own process group."""

    process_id: int
    host: str
    http_port: int
    grpc_port: int
    is_running: Callable[[], bool]
    draining_file: Path

    def connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection(self.host, self.http_port, timeout=5))

    def is_ready(self) -> bool:
        with self.connect() as connection:
            return _get(connection, "/v2/health/ready") is not None

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process_id, number)


@contextlib.contextmanager
def draining_file() -> Iterator[Path]:
    """Yields the path for `DRAINING_VARIABLE`, in a folder of its own."""
    with tempfile.TemporaryDirectory(prefix="aitune-draining-") as folder:
        yield Path(folder, "draining")


def drain_and_stop(triton: TritonProcess, plan: DrainPlan, gateway: Front | None) -> bool:
    """Refuses new work, waits for the rest, and ends Triton. Returns whether all that was accepted was answered."""
    try:
        with triton.connect() as held:
            is_held = _get(held, "/v2/health/live") is not None
            triton.send(signal.SIGTERM)
            if gateway:
                gateway.stop_accepting()
                gateway.wait(_UPLOAD_SECONDS)
            triton.draining_file.touch()
            is_drained = not is_held or _drain(triton, plan, held)
            is_drained = is_drained and (not gateway or gateway.wait(_DELIVERY_SECONDS))
        if is_drained:
            _let_answers_leave(triton)
        return is_drained
    finally:
        if triton.is_running():
            triton.send(signal.SIGKILL)


def _drain(triton: TritonProcess, plan: DrainPlan, held: http.client.HTTPConnection) -> bool:
    """Waits for Triton to finish the work that it accepted, and tells whether it did so in time.

    Where not all models say when they are done, it judges by the open connections and by Triton's use of the CPU.
    `held` is our own connection, which keeps the models running.
    """
    deadline = time.monotonic() + plan.seconds

    def has_no_clients() -> bool:
        return len(connections_to(triton.http_port)) <= 1 and not connections_to(triton.grpc_port)

    if not _wait_for(lambda: _is_unlocked(triton.draining_file.parent) or has_no_clients(), plan.seconds):
        return False
    if plan.all_models_drain:
        return triton.is_running()
    # The other models accept work for as long as clients send it. So patience starts with the first answer.
    statistics, patience = _get(held, "/v2/models/stats"), deadline
    while not has_no_clients():
        is_quiet = _is_quiet(triton)
        if patience == deadline and (is_quiet or _get(held, "/v2/models/stats") != statistics):
            patience = min(time.monotonic() + PATIENCE_SECONDS, deadline)
        # Over gRPC, Triton itself waits for a request that only seems idle. Over HTTP, stopping would cut it off.
        is_idle = is_quiet and len(connections_to(triton.http_port)) <= 1
        if is_idle or time.monotonic() > patience or not triton.is_running():
            return is_quiet
    return True


def _let_answers_leave(triton: TritonProcess) -> None:
    """Waits for Triton to end by itself, unless idle HTTP connections would keep it."""

    def is_all_sent() -> bool:
        return not any(connections_to(triton.http_port) + connections_to(triton.grpc_port))

    # Triton looks at its connections once a second.
    if _wait_for(lambda: not connections_to(triton.http_port), 1):
        _wait_for(lambda: not triton.is_running(), _DELIVERY_SECONDS)
    else:
        _wait_for(is_all_sent, _DELIVERY_SECONDS)


def _is_unlocked(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True


def _is_quiet(triton: TritonProcess) -> bool:
    before = cpu_seconds_of(triton.process_id)
    time.sleep(_QUIET_SECONDS)
    return cpu_seconds_of(triton.process_id) - before < _QUIET_SHARE_OF_A_CORE * _QUIET_SECONDS


def _get(connection: http.client.HTTPConnection, path: str) -> bytes | None:
    """Returns the body, or None if the request fails in any way."""
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        body = reply.read()
    except (OSError, http.client.HTTPException):
        return None
    return body if reply.status == http.client.OK else None


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
