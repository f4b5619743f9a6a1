"""Facts about this machine."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

_LIBRARIES = ("aitune-triton", "torch", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "tensorrt", "numpy")
STAGING_PREFIX = ".aitune-"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "aitune-triton"


def is_installed_code(path: str | Path) -> bool:
    """Whether a file belongs to Python, a library or this package, rather than to the user."""
    path, homes = Path(path), (sysconfig.get_path("stdlib"), Path(__file__).parent)
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or is_inside(path, homes)


def is_inside(path: Path, folders: Iterable[str | Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        if distribution := next(iter(importlib.metadata.distributions(name=name)), None):
            versions[name] = distribution.version
    return versions


def distributions_of(modules: Iterable[str]) -> dict[str, str]:
    """Their names and versions."""
    homes = _distributions_by_package()
    names = {name for module in modules for name in homes.get(module.partition(".")[0], ())}
    return {name: importlib.metadata.version(name) for name in sorted(names, key=str.lower)}


@functools.cache
def _distributions_by_package() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def hardware() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else None
    facts = {"cpu": model[1] if model else platform.machine(), "cores": str(usable_cores())}
    return facts | ({"gpu": gpu} if (gpu := gpu_name()) else {})


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all the host's cores, but is stopped when it has used its quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            return min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores


def gpu_name(device: str = "cuda") -> str | None:
    """With its compute capability, which is what ties a TensorRT plan to it."""
    import torch

    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"


def wait_for_gpu() -> None:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
