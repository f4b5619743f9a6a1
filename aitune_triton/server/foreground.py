"""Runs Triton in the foreground, for `serve`."""

import contextlib
import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ..errors import BadInputError, CheckFailedError
from ..records.manifest import read_manifests
from .drain_plan import drain_plan
from .lifetime import HARMLESS, LOOPBACK, Ports, has_other_models, launched, watched_id
from .upkeep.draining import DRAINING_VARIABLE, TRITON_FLAG, DrainPlan, TritonProcess, drain_and_stop, draining_file
from .upkeep.processes import PythonProcesses

if TYPE_CHECKING:
    from ..gateway.running import Gateway

logger = logging.getLogger(__name__)

# What Triton gets to stop by itself, should this process be killed.
_GRACE_SECONDS = 35
# Release 24.10 logs this each time that it ends a stream with an error's status, as the gateway asks it to.
_FALSE_ALARM = b"HandleCancellation called even when the context was not cancelled"
_OUR_FLAGS = re.compile(r"--(model-repository|model-store|(http|grpc|metrics)-(port|address))\b")


def serve_in_foreground(
    repository: Path,
    given: Path | None,
    host: str,
    ports: Ports,
    flags: Sequence[str],
    gateway: "Gateway | None",
    on_ready: Callable[[], None],
) -> None:
    """Runs Triton with its own `flags`, and the gateway in front of it, until a KeyboardInterrupt."""
    if ours := next(filter(_OUR_FLAGS.match, flags), None):
        raise BadInputError(f"{ours} cannot follow `--`. Give the repository, --host and the ports before it.")
    _require_free(host, ports)
    reachable = _local_host(host)
    models_are_fixed = not any(flag.startswith("--model-control-mode") for flag in flags)
    plan = drain_plan(repository, read_manifests(repository), has_other_models(repository))
    with (
        _filtered_log() as log,
        draining_file() as draining,
        launched(
            repository,
            given,
            host,
            ports,
            log,
            {DRAINING_VARIABLE: str(draining)},
            _GRACE_SECONDS,
            [TRITON_FLAG, *flags],
        ) as (process, _),
    ):
        triton = TritonProcess(
            watched_id(process), reachable, ports.http, ports.grpc, lambda: process.poll() is None, draining
        )
        if gateway:
            gateway.start()
        try:
            for _ in _watch(triton, models_are_fixed):
                on_ready()
        except KeyboardInterrupt:
            _stop(triton, plan, gateway)
        else:
            if process.returncode:
                raise CheckFailedError("Triton stopped with an error. Its log is above.")


def local_address(host: str, port: int) -> str:
    """Returns where this machine reaches a server that listens on `host`."""
    reachable = _local_host(host)
    return f"[{reachable}]:{port}" if ":" in reachable else f"{reachable}:{port}"


def _local_host(host: str) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host.strip("[]"), host.strip("[]"))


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


def _watch(triton: TritonProcess, models_are_fixed: bool) -> Iterator[None]:
    """Watches Triton until it ends, and yields once when it is ready."""
    python_processes, is_loaded = PythonProcesses(triton.process_id), False
    while triton.is_running():
        if python_processes.one_has_died():
            triton.send(signal.SIGKILL)  # It would wait for the requests of that process.
            raise CheckFailedError("One of Triton's Python processes has died, and Triton does not replace it.")
        if not is_loaded and (is_loaded := triton.is_ready()):
            if models_are_fixed:
                python_processes.expect_the_present_ones()
            yield
        time.sleep(0.5)


def _stop(triton: TritonProcess, plan: DrainPlan, gateway: "Gateway | None") -> None:
    logger.info("Answering the requests that were accepted. Another signal stops at once.")
    with contextlib.suppress(KeyboardInterrupt):
        if drain_and_stop(triton, plan, gateway):
            return
    raise CheckFailedError("Triton was stopped before it had answered every request.")


@contextlib.contextmanager
def _filtered_log() -> Iterator[IO[bytes]]:
    """Passes Triton's output on, less its false alarms and its complaints that this machine has no GPU."""
    has_gpu = Path("/dev/nvidiactl").exists()
    reading, writing = os.pipe()

    def pass_on() -> None:
        with os.fdopen(reading, "rb") as lines:
            for line in lines:
                is_noise = re.match(rb"[IWE]\d{4} ", line) and HARMLESS.search(line.decode(errors="replace"))
                if (has_gpu or not is_noise) and _FALSE_ALARM not in line:
                    sys.stderr.buffer.write(line)
                    sys.stderr.buffer.flush()

    thread = threading.Thread(target=pass_on, daemon=True)
    thread.start()
    try:
        with os.fdopen(writing, "wb") as log:
            yield log
    finally:
        thread.join(1)
