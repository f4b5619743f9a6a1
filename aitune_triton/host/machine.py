"""Facts about this machine."""

import contextlib
import ctypes
import gc
import os
import platform
import re
import sys
from pathlib import Path

from .devices import gpu_count, gpu_name


def hardware() -> dict[str, str]:
    """Names the CPU, its usable cores, and each kind of GPU."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else None
    facts = {"cpu": model[1] if model else platform.machine(), "cores": str(usable_cores())}
    gpus = dict.fromkeys(str(gpu_name(f"cuda:{index}")) for index in range(gpu_count()))
    return facts | ({"gpu": ", ".join(gpus)} if gpus else {})


def release_memory() -> None:
    """Hands what is no longer used back to the system, for a server that is about to start beside this process."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Counts the cores that this process may use. A container sees all the host's, whatever its quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            return min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores
