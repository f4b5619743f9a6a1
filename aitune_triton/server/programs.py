"""Finds `tritonserver` and `perf_analyzer`, or sets up the ones from NVIDIA's wheels."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..backends.base import Backend, embedded_model_source
from ..backends.forwarding import forwarding_model_source
from ..errors import MissingError
from ..host.files import import_root
from ..runtime.relay.supervisor import PYTHON_VARIABLE
from . import wheels
from .backend_python import find_backend_python, write_environment


@dataclass(frozen=True)
class Program:
    """How to start one of NVIDIA's programs."""

    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    is_embedded: bool = False


def installed_program(name: str, given: Path | None) -> Path | None:
    """Finds a program: the one that an option gave, or else on PATH or in NVIDIA's image."""
    if given is not None:
        if not (found := shutil.which(given)):
            raise MissingError(
                f"{given} is not a program that can be run. Correct --{name.replace('_', '-')}, or leave it out."
            )
        return Path(found).absolute()
    found = shutil.which(name) or shutil.which(name, path="/opt/tritonserver/bin")
    return Path(found) if found else None


def fetch_server(given: Path | None) -> None:
    """Fetches what the embedded server needs, so that a lack shows before a long build."""
    if not installed_program("tritonserver", given):
        wheels.unpacked(wheels.SERVER)
        find_backend_python().fetch_numpy()


def fetch_perf_analyzer(given: Path | None) -> None:
    if not installed_program("perf_analyzer", given):
        wheels.unpacked(wheels.PERF_ANALYZER)


def tritonserver(given: Path | None, scratch: Path, table: Sequence[Backend]) -> Program:
    """Returns the installed Triton, or else sets up the embedded one in `scratch`."""
    if found := installed_program("tritonserver", given):
        backends = found.resolve().parents[1] / "backends"
        flags = [f"--backend-directory={backends}"] if backends.is_dir() else []
        return Program([str(found), *flags], {PYTHON_VARIABLE: sys.executable})
    unpacked = wheels.unpacked(wheels.SERVER)
    home = unpacked / "pytriton" / "tritonserver"
    interpreter = find_backend_python()
    roots = list(dict.fromkeys(import_root(name) for name in (__name__, *(type(item).__module__ for item in table))))
    # Triton refuses a link for a backend's library, and that library finds its own by a relative path.
    python = scratch / "pytriton" / "tritonserver" / "backends" / "python"
    python.mkdir(parents=True)
    (scratch / "nvidia_pytriton.libs").symlink_to(unpacked / "nvidia_pytriton.libs")
    for folder in (home / "backends" / "python", home / "python_backend_stubs" / interpreter.version):
        for path in folder.iterdir():
            shutil.copy(path, python)
    for backend in table:
        (python.parent / backend.name).mkdir()
        source = embedded_model_source(backend) if interpreter.is_ours else forwarding_model_source(backend, roots)
        (python.parent / backend.name / "model.py").write_text(source, encoding="utf-8")
    programs, libraries = write_environment(interpreter, scratch / "python", roots)
    environment = {
        "PATH": _prepend("PATH", programs),
        "LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", libraries),
        PYTHON_VARIABLE: sys.executable,
    }
    return Program([str(home / "bin" / "tritonserver"), f"--backend-directory={python.parent}"], environment, True)


def perf_analyzer(given: Path | None, scratch: Path) -> Program:
    """Returns the installed perf_analyzer, or else sets up the wheel's in `scratch`."""
    if found := installed_program("perf_analyzer", given):
        return Program([str(found)])
    libraries = wheels.unpacked(wheels.SERVER) / "nvidia_pytriton.libs"
    for name, pattern in (("libcudart.so.12", "libcudart*"), ("libb64.so.0d", "libb64*")):
        (scratch / name).symlink_to(next(libraries.glob(pattern)))
    program = next(wheels.unpacked(wheels.PERF_ANALYZER).glob("*.data/data/bin/perf_analyzer"))
    return Program([str(program)], {"LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", scratch)}, True)


def _prepend(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))
