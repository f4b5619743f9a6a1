"""Finds what the C++ compiler needs to build a package for CUDA: the toolkit's headers, and the driver's library."""

import ctypes
import os
import re
import shutil
import tempfile
from pathlib import Path

# PyTorch's own wheels bring the first header, but not the second, which every other one includes.
_HEADERS = ("cuda.h", "crt/host_defines.h")
_USUAL_FOLDER = Path("/usr/local/cuda")


def find_toolkit() -> Path | None:
    """Returns the folder of the CUDA toolkit. PyTorch takes the one above `nvcc`, even if that is a wrapper script."""
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        folders = [Path(named)]
    elif nvcc := shutil.which("nvcc"):
        folders = [Path(nvcc).resolve().parents[1], _USUAL_FOLDER]
    else:
        folders = [_USUAL_FOLDER]
    for folder in folders:
        if all((folder / "include" / header).is_file() for header in _HEADERS):
            return folder
    return None


def point_compiler_at_cuda() -> None:
    """Sets the environment of the process that compiles. PyTorch reads it when its compiler is imported."""
    os.environ["CUDA_HOME"] = str(find_toolkit())
    # `-lcuda` looks for `libcuda.so`, and a container's driver often has only `libcuda.so.1`.
    links = Path(tempfile.mkdtemp())
    (links / "libcuda.so").symlink_to(_path_of_library("libcuda.so.1"))
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, (os.environ.get("LIBRARY_PATH"), str(links))))


def _path_of_library(name: str) -> str:
    """Loads a library, and returns the file that the dynamic loader chose for it."""
    ctypes.CDLL(name)
    stem = re.escape(name.partition(".so")[0])
    paths: list[str] = re.findall(rf"(/.*/{stem}\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return paths[0]
