"""Fetches NVIDIA's wheels through pip, pinned by hash, and keeps them unpacked in the user's cache folder.

They are unpacked, not installed: their pins on NumPy and protobuf would break the user's environment.
"""

import importlib.util
import logging
import platform
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ..errors import MissingError
from ..host.files import cache_folder

logger = logging.getLogger(__name__)

OUR_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Wheel:
    """A wheel to fetch, with the hashes of its files for every platform."""

    requirement: str
    platforms: tuple[str, ...]
    hashes: tuple[str, ...]
    python: str | None = None
    """The version of Python that it is for, if each has a file of its own."""

    @property
    def folder(self) -> Path:
        name = f"{self.requirement.replace('==', '-')}-{platform.machine()}"
        if self.python:
            name += f"-{self.python}"
        return cache_folder() / "wheels" / name


SERVER = Wheel(
    "nvidia-pytriton==0.7.0",
    ("manylinux_2_35",),
    (
        "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df",
        "f99e07ee56fe065337453956afba17d2673e02ec6a632c3de26ce6e7b32a0898",
    ),
)
PERF_ANALYZER = Wheel(
    "tritonclient==2.51.0",
    ("manylinux1", "manylinux2014"),
    (
        "c485bb0123bdf310f90bc8b03d3489b28df2ffed55b30c7eee0b795b48113d52",
        "ee6f5a508409f6c95069f4d77d34e97bef84fb4a1aedb5d82ad0ad311ad128d5",
    ),
)
# The library behind pixi, which installs a Python where the machine has none that Triton can use.
RATTLER = Wheel(
    "py-rattler==0.30.0",
    ("manylinux2014", "manylinux_2_28"),
    (
        "01f325df4a174af9f7ebdc286f2c8dcda71f9719d2c3a96c8d6768aa76714a6d",
        "30b3a85d4b722cf4337834ccc6d614484de10ae95cb84e00582531f09147ed0a",
    ),
)
_NUMPY_HASHES = (
    "d209d8969599b27ad20994c8e41936ee0964e6da07478d6c35016bc386b66ad4",
    "ffa75af20b44f8dba823498024771d5ac50620e6915abac414251bd971b4529f",
    "7ab55401287bfec946ced39700c053796e7cc0e3acbef09993a9ad2adba6ca6e",
    "666dbfb6ec68962c033a450943ded891bed2d54e6755e35e5835d63f4f6931d5",
    "9fad7dcb1aac3c7f0584a5a8133e3a43eeb2fe127f47e3632d43d677c66c102b",
    "675d61ffbfa78604709862923189bad94014bef562cc35cf61d3a07bba02a7ed",
)


def numpy_1(python: str) -> Wheel:
    """Returns NumPy 1.x for a version of Python. Under NumPy 2, that server's Python backend sends empty tensors."""
    return Wheel("numpy==1.26.4", ("manylinux2014",), _NUMPY_HASHES, python)


def why_unsupported() -> str | None:
    """Says why NVIDIA's wheels do not run on this machine, or returns None."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "NVIDIA's wheels run only on Linux, on x86-64 or aarch64"
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        return "NVIDIA's wheels need glibc 2.35 or later (Ubuntu 22.04, Debian 12)"
    return None


def unpacked(wheel: Wheel, python: Path | None = None) -> Path:
    """Returns the folder of a wheel's files, fetching it on first use. It appears by one rename, whole.

    `python` is the interpreter to compile its modules for.
    """
    if wheel.folder.is_dir():
        return wheel.folder
    if reason := why_unsupported():
        raise MissingError(f"There is no Triton on this machine, and {reason}. Run this inside NVIDIA's Triton image.")
    draft = wheel.folder.with_name(f"{wheel.folder.name}.partial")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{wheel.folder}.lock"):
            if not wheel.folder.is_dir():
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                _unzip(_download(wheel, draft), draft / "files")
                if python:  # The server writes no bytecode, and would compile it at every start.
                    compiler = [str(python), "-I", "-m", "compileall", "-qq", "-x", "/tests/", "-d", str(wheel.folder)]
                    subprocess.run([*compiler, draft / "files"], check=False)
                (draft / "files").rename(wheel.folder)
                shutil.rmtree(draft)
    except OSError as error:
        raise MissingError(
            f"Cannot keep {wheel.requirement} in {draft.parent}: {error}. Set XDG_CACHE_HOME."
        ) from error
    return wheel.folder


def _download(wheel: Wheel, folder: Path) -> Path:
    """Downloads a wheel into `folder` with pip, held to its pinned hashes, and returns its path."""
    logger.info("Fetching %s, once", wheel.requirement)
    pinned = folder / "requirements.txt"
    pinned.write_text(" ".join([wheel.requirement, *(f"--hash=sha256:{digest}" for digest in wheel.hashes)]))
    command = [
        *_pip(),
        "download",
        "--quiet",
        "--no-deps",
        "--only-binary=:all:",
        "--require-hashes",
        "-r",
        str(pinned),
    ]
    command += [f"--platform={name}_{platform.machine()}" for name in wheel.platforms]
    command += [f"--python-version={wheel.python or OUR_PYTHON}", f"--dest={folder}"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise MissingError(
            f"pip could not fetch {wheel.requirement}. Check its index and your network, or give --tritonserver "
            "and --perf-analyzer.\n" + "\n".join(done.stderr.strip().splitlines()[-4:])
        )
    return next(folder.glob("*.whl"))


def _pip() -> list[str]:
    """Returns the command of pip. An environment made by uv has no pip, and Ubuntu's Python has no ensurepip."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    spec = importlib.util.find_spec("ensurepip")
    bundled = spec and next(Path(str(spec.origin)).parent.glob("_bundled/pip-*.whl"), None)
    return [sys.executable, str(bundled / "pip")] if bundled else [shutil.which("pip3") or "pip"]


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)
    for name in ("tritonserver", "triton_python_backend_stub", "perf_analyzer"):
        for program in filter(Path.is_file, folder.rglob(name)):
            program.chmod(0o755)
