"""Finds `tritonserver` and `perf_analyzer`, or sets up the ones from NVIDIA's wheels."""

import os
import shutil
import site
import sys
import sysconfig
import venv
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..backends.base import Backend, embedded_model_source
from ..errors import MissingError
from ..host.files import import_root
from ..runtime.relay.supervisor import PYTHON_VARIABLE
from . import wheels


@dataclass(frozen=True)
class Program:
    """How to start one of NVIDIA's programs."""

    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    is_embedded: bool = False


def installed_program(name: str, given: Path | None) -> Path | None:
    if given is not None:
        if not (found := shutil.which(given)):
            raise MissingError(
                f"{given} is not a program that can be run. Correct --{name.replace('_', '-')}, or leave it out."
            )
        return Path(found).absolute()
    found = shutil.which(name) or shutil.which(name, path="/opt/tritonserver/bin")
    return Path(found) if found else None


def fetch_server(given: Path | None) -> None:
    """Fails now, before a long build, if there will be no server."""
    if not installed_program("tritonserver", given):
        python_library()
        wheels.unpacked(wheels.SERVER)
        wheels.unpacked(wheels.NUMPY)


def fetch_perf_analyzer(given: Path | None) -> None:
    if not installed_program("perf_analyzer", given):
        wheels.unpacked(wheels.PERF_ANALYZER)


def tritonserver(given: Path | None, scratch: Path, table: Sequence[Backend]) -> Program:
    if found := installed_program("tritonserver", given):
        backends = found.resolve().parents[1] / "backends"
        flags = [f"--backend-directory={backends}"] if backends.is_dir() else []
        return Program([str(found), *flags], {PYTHON_VARIABLE: sys.executable})
    unpacked = wheels.unpacked(wheels.SERVER)
    home = unpacked / "pytriton" / "tritonserver"
    # Triton refuses a link for a backend's library, and that library finds its own by a relative path.
    python = scratch / "pytriton" / "tritonserver" / "backends" / "python"
    python.mkdir(parents=True)
    (scratch / "nvidia_pytriton.libs").symlink_to(unpacked / "nvidia_pytriton.libs")
    for path in (*(home / "backends" / "python").iterdir(), *(home / "python_backend_stubs" / wheels.PYTHON).iterdir()):
        shutil.copy(path, python)
    for backend in table:
        (python.parent / backend.name).mkdir()
        (python.parent / backend.name / "model.py").write_text(embedded_model_source(backend))
    environment = {
        "PATH": _prepend("PATH", _numpy_1_environment(scratch / "python", table)),
        "LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", python_library().parent),
        PYTHON_VARIABLE: sys.executable,
    }
    return Program([str(home / "bin" / "tritonserver"), f"--backend-directory={python.parent}"], environment, True)


def perf_analyzer(given: Path | None, scratch: Path) -> Program:
    if found := installed_program("perf_analyzer", given):
        return Program([str(found)])
    libraries = wheels.unpacked(wheels.SERVER) / "nvidia_pytriton.libs"
    for name, pattern in (("libcudart.so.12", "libcudart*"), ("libb64.so.0d", "libb64*")):
        (scratch / name).symlink_to(next(libraries.glob(pattern)))
    program = next(wheels.unpacked(wheels.PERF_ANALYZER).glob("*.data/data/bin/perf_analyzer"))
    return Program([str(program)], {"LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", scratch)}, True)


def _prepend(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))


def python_library() -> Path:
    name = f"libpython{wheels.PYTHON}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix) / "lib"):
        for path in (Path(folder) / name, Path(folder) / str(sysconfig.get_config_var("MULTIARCH")) / name):
            if path.exists():
                return path
    raise MissingError(
        f"Triton's Python backend needs {name}, which this Python lacks. Install it "
        f"(apt install libpython{wheels.PYTHON}), or use a Python that was built with --enable-shared."
    )


def _numpy_1_environment(folder: Path, table: Sequence[Backend]) -> Path:
    """The backend takes the first Python on PATH. This one sees NumPy 1.x first, then the user's packages."""
    venv.create(folder, symlinks=True)
    sites = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    roots = dict.fromkeys(import_root(name) for name in (__name__, *(type(backend).__module__ for backend in table)))
    steps = [("sys.path.append", wheels.unpacked(wheels.NUMPY))]
    steps += [*(("site.addsitedir", Path(path)) for path in sites), *(("sys.path.append", root) for root in roots)]
    # As bytes, as that Python reads this file, and names its own, in ASCII.
    lines = [f"import os, site, sys; {add}(os.fsdecode({bytes(path)!r}))" for add, path in steps]
    (folder / "lib" / f"python{wheels.PYTHON}" / "site-packages" / "user.pth").write_text("\n".join(lines) + "\n")
    return folder / "bin"
