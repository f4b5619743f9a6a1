"""Triton for as long as the user wants it."""

import contextlib
import http.client
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from ..errors import BadInputError, CheckFailedError
from .lifetime import HARMLESS, LOOPBACK, REAPING_SECONDS, Ports, has_dead_child, launched

# Triton itself gives the requests that it has accepted 30 seconds.
_GRACE_SECONDS = 35
_OUR_FLAGS = re.compile(r"--(model-repository|model-store|(http|grpc|metrics)-(port|address))\b")


def serve_in_foreground(
    repository: Path, given: Path | None, host: str, ports: Ports, flags: Sequence[str], on_ready: Callable[[str], None]
) -> None:
    """`flags` are Triton's own. `on_ready` is given the HTTP address."""
    if ours := next(filter(_OUR_FLAGS.match, flags), None):
        raise BadInputError(f"{ours} cannot follow `--`. Give the repository, --host and the ports before it.")
    _require_free(host, ports)
    reachable = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host.strip("[]"), host.strip("[]"))
    address = f"[{reachable}]:{ports.http}" if ":" in reachable else f"{reachable}:{ports.http}"
    with (
        _filtered_log() as log,
        launched(repository, given, host, ports, log, {}, _GRACE_SECONDS, flags) as (process, _),
    ):
        is_announced = False
        for _ in _while_well(process):
            if not is_announced and (is_announced := _is_ready(address)):
                on_ready(address)


def _require_free(host: str, ports: Ports) -> None:
    if len(set(vars(ports).values())) < 3:
        raise BadInputError("The HTTP, gRPC and metrics ports must differ.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for service, port in vars(ports).items():
        try:
            socket.create_server((host.strip("[]"), port), family=family).close()
        except OSError as error:
            raise BadInputError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Change --{service}-port or --host."
            ) from None


def _while_well(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Triton neither replaces a Python process of its own that died, nor stops saying that it is ready."""
    last_seen_well = time.monotonic()
    while process.poll() is None:
        if not has_dead_child(process.pid):
            last_seen_well = time.monotonic()
        elif time.monotonic() > last_seen_well + REAPING_SECONDS:
            raise CheckFailedError("One of Triton's Python processes has died, and Triton does not replace it.")
        yield
        time.sleep(0.5)
    if process.returncode:
        raise CheckFailedError("Triton stopped with an error. Its log is above.")


def _is_ready(address: str) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(address, timeout=5)) as connection:
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == http.client.OK
    return False


@contextlib.contextmanager
def _filtered_log() -> Iterator[IO[bytes]]:
    """Passes Triton's output on, less its complaints that this machine has no GPU."""
    has_gpu = Path("/dev/nvidiactl").exists()
    reading, writing = os.pipe()

    def pass_on() -> None:
        with os.fdopen(reading, "rb") as lines:
            for line in lines:
                is_noise = re.match(rb"[IWE]\d{4} ", line) and HARMLESS.search(line.decode(errors="replace"))
                if has_gpu or not is_noise:
                    sys.stderr.buffer.write(line)
                    sys.stderr.buffer.flush()

    thread = threading.Thread(target=pass_on, daemon=True)
    thread.start()
    try:
        with os.fdopen(writing, "wb") as log:
            yield log
    finally:
        thread.join(1)
