"""The `serve` and `gateway` jobs: run Triton on a repository, and the gateway in front of a Triton."""

import contextlib
import ipaddress
import logging
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..emit.staging import locked
from ..emit.switching import prepare_for_watching
from ..errors import BadInputError, CheckFailedError
from ..gateway import API_KEY_VARIABLE, DEFAULT_PORT
from ..records.configs import served_manifests
from ..records.manifest import CALLS_FILE, REPORT_FILE, Manifest, read_manifests, read_stored
from ..records.report import Report
from ..records.stored_calls import read_calls
from ..report import findings
from ..report.terminal import print_usage
from ..report.usage import describe_usage
from ..server.foreground import local_address, serve_in_foreground
from ..server.host_fit import unfit_models
from ..server.lifetime import Ports
from ..server.watching import WATCH_FLAGS, watching

if TYPE_CHECKING:
    from ..gateway.running import Gateway

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServeOptions:
    """How `serve` listens, and what it runs."""

    host: str
    ports: Ports
    api_port: int | None
    """None: the usual port, and only if an entry declares an `api`."""
    max_body_mib: int
    tritonserver: Path | None
    triton_flags: Sequence[str]
    watches: bool
    """It follows the versions that are added to the repository, switched and pruned."""


def serve(repository: Path, options: ServeOptions) -> None:
    """Runs Triton, and the gateway if it is wanted, until a signal stops them."""
    if not any(path.is_dir() for path in repository.iterdir()) or (repository / "config.pbtxt").exists():
        raise BadInputError(f"{repository} is not a model repository. Give the folder that holds the models' folders.")
    host, ports, api_port, gateway = options.host, options.ports, options.api_port, None
    if api_port is None and any(manifest.interface.api for manifest in read_manifests(repository)):
        api_port = DEFAULT_PORT
    if api_port in vars(ports).values():
        raise BadInputError(f"The gateway cannot share port {api_port} with Triton. Change --api-port.")
    if api_port is not None:
        gateway = _open_gateway(local_address(host, ports.grpc), host, api_port, options.max_body_mib)
        if gateway.api_key and not _is_loopback(host):
            logger.warning("Warning: %s guards only port %s. Keep Triton's ports private.", API_KEY_VARIABLE, api_port)

    def announce() -> None:
        address = local_address(host, ports.http)
        print(f"Ready, with HTTP on {address} and gRPC on port {ports.grpc}.", flush=True)
        if api_port is not None:
            _announce_gateway(host, api_port)
        for manifest in {manifest.name: manifest for manifest in served_manifests(repository)}.values():
            _announce_entry(repository, manifest, address)

    with contextlib.ExitStack() as stack:
        flags = list(options.triton_flags)
        if options.watches:
            _require_watchable(repository, flags)
            with locked(repository):
                stack.enter_context(watching(repository, local_address(host, ports.grpc)))
                for name in {manifest.name for manifest in read_manifests(repository)}:
                    prepare_for_watching(repository, name)
            flags = [*WATCH_FLAGS, *flags]
        serve_in_foreground(repository, options.tritonserver, host, ports, flags, gateway, announce)


def _require_watchable(repository: Path, flags: Sequence[str]) -> None:
    if any(flag.startswith(("--model-control-mode", "--repository-poll-secs")) for flag in flags):
        raise BadInputError("--watch decides how Triton loads models. Leave out that option, or Triton's own flags.")
    for manifest in read_manifests(repository):
        for model, reason in unfit_models(manifest).items():
            raise BadInputError(f"--watch loads every model, and {model} cannot run here: {reason}. Build it again.")


def serve_gateway(url: str, host: str, port: int, max_body_mib: int) -> None:
    """Runs the gateway alone, in front of the Triton at `url`, until a signal stops it."""
    address, _, grpc_port = url.rpartition(":")
    if not address or "/" in address or not grpc_port.isdecimal():
        raise BadInputError("--url takes Triton's gRPC address as HOST:PORT, such as 127.0.0.1:8001.")
    gateway = _open_gateway(url, host, port, max_body_mib)
    if not gateway.run_until_interrupted(lambda: _announce_gateway(host, port)):
        raise CheckFailedError("The gateway has failed. Its log is above.")


def _open_gateway(url: str, host: str, port: int, max_body_mib: int) -> "Gateway":
    from ..gateway.running import CannotStartError, Gateway  # Most servers have no need of these imports.

    try:
        return Gateway(url, host, port, max_body_mib)
    except CannotStartError as error:
        raise BadInputError(str(error)) from None


def _is_loopback(host: str) -> bool:
    addresses = socket.getaddrinfo(host.strip("[]") or None, 0, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses)


def _announce_gateway(host: str, port: int) -> None:
    root = f"http://{local_address(host, port)}"
    print(f"The gateway's base URL is {root}/v1, and {root}/docs shows its routes.", flush=True)


def _announce_entry(repository: Path, manifest: Manifest, address: str) -> None:
    if not (repository / manifest.folder / CALLS_FILE).exists():  # The copy that `package` makes.
        print(f"{manifest.name}: version {manifest.version}", flush=True)
        return
    calls = read_calls(repository / manifest.folder / CALLS_FILE)
    report = read_stored(repository / manifest.folder / REPORT_FILE, Report)
    print(f"{manifest.name}: {findings.speed(report)}", flush=True)
    print_usage(describe_usage(repository, manifest, calls, address), report.own_limits)
