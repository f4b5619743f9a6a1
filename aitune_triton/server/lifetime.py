"""Starts and stops a Triton server. No process outlives its `with` block, or this process."""

import contextlib
import os
import re
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from ..backends.base import Backend
from ..backends.table import BACKENDS
from ..errors import CheckFailedError
from ..records.manifest import EMBEDDED_CONFIG, Manifest, read_manifests
from .backend_python import require_packages_for
from .entry import Entry
from .host_fit import models_to_leave_out
from .programs import Program, tritonserver
from .upkeep.processes import PythonProcesses, children_of

LOOPBACK = "127.0.0.1"
_START_SECONDS = 900
# Where the Python backend says that an error passed through the relay, which tells a user nothing.
_OUR_FRAMES = re.compile(r"^At:$(\n +\S.*\(\d+\): .*$)+", re.MULTILINE)
HARMLESS = re.compile(r"CUDA driver|[Pp]inned|NVML|DCGM|CudaDriverHelper|number of CUDA devices|CUDA memory pool")


@dataclass(frozen=True)
class Ports:
    """Where a server listens."""

    http: int
    grpc: int
    metrics: int


@dataclass(frozen=True)
class Server:
    """A running Triton; `url` is its gRPC address."""

    url: str
    description: str
    process_id: int | None = None
    metrics_url: str | None = None

    def entry(self, manifest: Manifest) -> Entry:
        return Entry(self.url, manifest.name, manifest.version, manifest.interface, manifest.models)


def free_ports() -> Ports:
    """Returns three ports on loopback that nothing listens on now."""
    with contextlib.ExitStack() as stack:
        return Ports(*(stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(3)))


@contextlib.contextmanager
def watched(
    program: Program, arguments: Sequence[str], scratch: Path, log: IO[bytes] | None, grace: float = 0, prefix: str = ""
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs a program in `scratch` under the watchdog, which ends its children and removes that folder afterwards."""
    watchdog = [sys.executable, "-I", str(Path(__file__).with_name("watchdog.py"))]
    command = [*watchdog, str(grace), prefix or secrets.token_hex(8), str(scratch), *program.command, *arguments]
    environment = os.environ | program.environment
    with subprocess.Popen(
        command, cwd=scratch, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            assert process.stdin is not None
            process.stdin.close()
            process.wait()


@contextlib.contextmanager
def launched(
    repository: Path,
    given: Path | None,
    host: str,
    ports: Ports,
    log: IO[bytes] | None,
    environment: Mapping[str, str],
    grace: float,
    flags: Sequence[str] = (),
    table: Sequence[Backend] = BACKENDS,
) -> Iterator[tuple["subprocess.Popen[bytes]", Program]]:
    """Starts Triton on a repository, and yields its process without waiting until it is ready."""
    with tempfile.TemporaryDirectory(prefix="aitune-server-", dir=_plain_temporary_folder()) as folder:
        served = repository
        if unfit := models_to_leave_out(repository, given, table):
            (served := Path(folder) / "repository").mkdir()
            for model in (path for path in repository.iterdir() if path.is_dir() and path.name not in unfit):
                (served / model.name).symlink_to(model.absolute())
        elif not _is_plain(repository):
            (served := Path(folder) / "repository").symlink_to(repository.absolute())
        program = tritonserver(given, Path(folder), table)
        if program.is_embedded:
            require_packages_for(read_manifests(repository))
        prefix = f"aitune_{secrets.token_hex(6)}_"
        arguments = [
            f"--model-repository={served}",
            f"--backend-config=python,shm-region-prefix-name={prefix}",
            *flags,
        ]
        for service, port in vars(ports).items():
            arguments += [f"--{service}-address={host}", f"--{service}-port={port}"]
        if program.is_embedded and not any(flag.startswith("--model-config-name") for flag in flags):
            arguments.append(f"--model-config-name={EMBEDDED_CONFIG}")
        if program.is_embedded and not has_other_models(repository):
            arguments.append("--disable-auto-complete-config")  # It would start each Python process twice.
        # Bytecode in the repository would count as a change to it.
        variables = {**program.environment, **environment, "PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": folder}
        with watched(Program(program.command, variables), arguments, Path(folder), log, grace, prefix) as process:
            yield process, program


@contextlib.contextmanager
def running_server(
    repository: Path,
    given: Path | None = None,
    flags: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    table: Sequence[Backend] = BACKENDS,
) -> Iterator[Server]:
    """Starts Triton on loopback and free ports, and yields it once it is ready.

    It cannot reach a model hub, as a repository has to stand alone.
    """
    ports = free_ports()
    with tempfile.TemporaryDirectory() as no_hub, tempfile.TemporaryFile() as log:
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": no_hub, "HF_HUB_CACHE": no_hub, **(environment or {})}
        with launched(repository, given, LOOPBACK, ports, log, offline, 0, flags, table) as (process, program):
            url, start = f"{LOOPBACK}:{ports.grpc}", time.monotonic()
            # Triton waits for ever on a Python model whose process died while it loaded.
            python_processes = PythonProcesses(watched_id(process))
            while not (version := _version_if_ready(url)):
                is_late = time.monotonic() > start + _START_SECONDS
                if process.poll() is not None or is_late or python_processes.one_has_died():
                    log.seek(0)
                    raise CheckFailedError(f"Triton did not start. From its log:\n{relevant_lines(log.read())}")
                time.sleep(0.1)
            backends = "embedded, with Python-based backends" if program.is_embedded else "with its native backends"
            yield Server(
                url, f"tritonserver {version}, {backends}", process.pid, f"http://{LOOPBACK}:{ports.metrics}/metrics"
            )


def _is_plain(path: Path) -> bool:
    """Tells whether a path needs no quotes. The Python backend hands paths to a shell without any."""
    return shlex.quote(str(path)) == str(path)


def _plain_temporary_folder() -> str | None:
    return None if _is_plain(Path(tempfile.gettempdir())) else "/tmp"


def has_other_models(repository: Path) -> bool:
    """Tells whether the repository holds models that aitune-triton did not build."""
    ours = {model for manifest in read_manifests(repository) for model in manifest.models}
    return any(path.name not in ours for path in repository.iterdir() if path.is_dir())


def watched_id(watchdog: "subprocess.Popen[bytes]") -> int:
    """Returns the process id of the watched program, or the watchdog's own if the program has ended."""
    while watchdog.poll() is None:
        for child in children_of(watchdog.pid):
            return child.id
        time.sleep(0.02)
    return watchdog.pid


def _version_if_ready(url: str) -> str | None:
    with contextlib.suppress(InferenceServerException), triton.InferenceServerClient(url) as client:
        if client.is_server_ready(client_timeout=5):
            return str(client.get_server_metadata().version)
    return None


def relevant_lines(log: bytes) -> str:
    """Picks the errors from Triton's log, each with the lines that continue it; or else the end of the log."""
    text = log.decode(errors="replace")
    entries = re.split(r"^(?=[IWEF]\d{4} )", text, flags=re.MULTILINE)
    errors = [
        e.partition("] ")[2].strip().strip('"').replace("\\n", "\n") for e in entries if re.match(r"[EF]\d{4}", e)
    ]
    lines = _OUR_FRAMES.sub("", "\n".join(dict.fromkeys(e for e in errors if not HARMLESS.search(e)))).splitlines()[:20]
    return "\n".join(f"  {line[:600]}" for line in lines or text.splitlines()[-12:] if line.strip())
