"""Finds the interpreter for the embedded server's Python backend, or fetches one.

That backend needs NumPy 1.x, which ends at Python 3.12, and a shared libpython. Where this process's Python fits, it is
used. Otherwise another one relays the requests, and the user's code and graphs still run in this one.
"""

import json
import logging
import os
import platform
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ..errors import MissingError
from ..host.files import PACKAGE_FOLDER, cache_folder
from ..records.manifest import Manifest
from . import wheels

logger = logging.getLogger(__name__)

BACKEND_PYTHON_VARIABLE = "AITUNE_TRITON_BACKEND_PYTHON"
_VERSIONS = ("3.12", "3.11", "3.10")
_WANTED = "Python 3.10 to 3.12 with its shared library (libpython3.x.so.1.0)"
_DESCRIBE = (
    "import json, site, sys, sysconfig; print(json.dumps(['%d.%d' % sys.version_info[:2], sys.base_prefix,"
    " *map(sysconfig.get_config_var, ('LIBDIR', 'MULTIARCH')), site.getsitepackages()]))"
)
_IMPORT_THE_LAST_MODEL = """import os, sys
sys.path.insert(0, next(folder for folder in reversed(sys.path) if os.path.isfile(f"{folder}/model.py")))
del sys.modules["model"]
import model
"""
"""Triton appends a backend's folder to the path, and imports `model`. The user's `model.py` would be found first."""


@dataclass(frozen=True)
class BackendPython:
    """An interpreter that Triton's Python backend can embed."""

    executable: Path
    version: str
    library: Path
    site_packages: tuple[str, ...]
    is_ours: bool
    """It is the one that runs this process, so Triton's Python models can import the user's packages."""

    def fetch_numpy(self) -> Path:
        """Returns a folder that holds NumPy 1.x for it."""
        return wheels.unpacked(wheels.numpy_1(self.version), self.executable)


def find_backend_python() -> BackendPython:
    """Returns an interpreter of this machine that fits, or else fetches one."""
    return installed_backend_python() or _fetch()


def installed_backend_python() -> BackendPython | None:
    """Returns the interpreter that the user named, or else the first that fits: ours, a fetched one, one on PATH."""
    if given := os.environ.get(BACKEND_PYTHON_VARIABLE):
        if found := _if_it_fits(given):
            return found
        raise MissingError(f"{BACKEND_PYTHON_VARIABLE} names {given}, which is not a {_WANTED}.")
    if ours := _if_it_fits(sys.executable, is_ours=True):
        return ours
    others = [str(_fetched_folder() / "bin" / "python3"), *(f"python{version}" for version in _VERSIONS)]
    return next(filter(None, map(_if_it_fits, others)), None)


def describe_backend_python() -> str:
    """Says which interpreter the embedded server will use, without fetching one."""
    found = installed_backend_python()
    if found is None:
        return f"Python {_VERSIONS[0]}, which is fetched from conda-forge on first use"
    return f"Python {found.version}, {found.executable}"


def require_packages_for(manifests: Sequence[Manifest]) -> None:
    """Refuses an early repository, which runs the user's code in Triton's own Python, if that lacks their packages."""
    without_workers = [manifest.name for manifest in manifests if not manifest.has_workers]
    if without_workers and not os.environ.get(BACKEND_PYTHON_VARIABLE) and not find_backend_python().is_ours:
        raise MissingError(
            f"{without_workers[0]} was built by an early release, and runs its code in Triton's own Python. "
            f"Set {BACKEND_PYTHON_VARIABLE} to a {_WANTED} that has its packages, or build it again."
        )


def write_environment(python: BackendPython, folder: Path, import_roots: Sequence[Path]) -> tuple[Path, Path]:
    """Makes a virtual environment that sees NumPy 1.x first. Returns the folders for PATH and LD_LIBRARY_PATH.

    The backend takes the environment of the first Python on PATH.
    """
    subprocess.run([python.executable, "-I", "-m", "venv", "--without-pip", folder], check=True)
    packages = folder / "lib" / f"python{python.version}" / "site-packages"
    steps = [("sys.path.append", python.fetch_numpy())]
    if python.is_ours:  # The backend ignores this variable, and would find other packages than the build did.
        named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        steps += [("sys.path.append", Path(path).absolute()) for path in named]
    steps += [("site.addsitedir", Path(path)) for path in python.site_packages]
    if python.is_ours:
        if site.ENABLE_USER_SITE:
            steps.append(("site.addsitedir", Path(site.getusersitepackages())))
        steps += [("sys.path.append", root) for root in import_roots]
        libraries = python.library.parent
    else:
        # Links, as the packages beside ours are for another Python, and its other libraries could shadow the user's.
        (packages / PACKAGE_FOLDER.name).symlink_to(PACKAGE_FOLDER)
        libraries = folder / "lib"
        (libraries / python.library.name).symlink_to(python.library)
    paths = [_in_ascii(path, folder / f"packages-{number}") for number, (_, path) in enumerate(steps)]
    lines = [f"import site, sys; {add}({str(path)!r})\n" for (add, _), path in zip(steps, paths, strict=True)]
    (packages / "user.pth").write_text("".join(lines))
    (packages / "model.py").write_text(_IMPORT_THE_LAST_MODEL)
    return folder / "bin", libraries


def _in_ascii(path: Path, link: Path) -> Path:
    """Returns the path, or else a new link to it. The backend's Python 3.12 loads no extension from any other path."""
    if str(path).isascii():
        return path
    link.symlink_to(path)
    return link


def _if_it_fits(command: str, is_ours: bool = False) -> BackendPython | None:
    """Returns the Python that `command` runs, or None unless it has a version and a shared library to embed."""
    executable = shutil.which(command)
    if executable is None:
        return None
    try:
        answer = subprocess.run([executable, "-I", "-c", _DESCRIBE], capture_output=True, check=True)
        version, prefix, library_folder, architecture, sites = json.loads(answer.stdout.rstrip().rpartition(b"\n")[2])
    except (
        OSError,
        ValueError,
        subprocess.CalledProcessError,
    ):  # Such as pyenv's shim of a version that is not active.
        return None
    if version not in _VERSIONS:
        return None
    for folder in (Path(library_folder), Path(prefix, "lib")):
        for place in (folder, folder / str(architecture)):
            if (library := place / f"libpython{version}.so.1.0").exists():
                return BackendPython(Path(executable).absolute(), version, library, tuple(sites), is_ours)
    return None


def _fetched_folder() -> Path:
    return cache_folder() / f"python-{_VERSIONS[0]}-{platform.machine()}"


def _fetch() -> BackendPython:
    """Installs conda-forge's Python into the cache. Its folder appears by one rename, whole."""
    folder, installer = _fetched_folder(), wheels.unpacked(wheels.RATTLER)
    advice = f"Install a {_WANTED}, and put it on PATH or name it in {BACKEND_PYTHON_VARIABLE}."
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not folder.exists():
            logger.info("Fetching Python %s for Triton's own process, once", _VERSIONS[0])
            script = Path(__file__).with_name("install_python.py")
            command = [sys.executable, "-I", str(script), str(installer), _VERSIONS[0], scratch, str(folder)]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                reason = done.stderr.strip().rpartition("\n")[2]
                raise MissingError(f"Triton needs another Python, which could not be fetched ({reason}). {advice}")
            Path(scratch, "python").rename(folder)
    if found := _if_it_fits(str(folder / "bin" / "python3")):
        return found
    raise MissingError(f"The Python in {folder} does not run. Delete that folder, and it is fetched again.")
