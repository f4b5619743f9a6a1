"""Facts about this machine."""

import contextlib
import ctypes
import gc
import hashlib
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .devices import gpu_count, gpu_name

_WAIT_POLICY = "OMP_WAIT_POLICY"
_PROBE_SECONDS = 0.3
_QUIET_SHARE = 0.7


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


@contextlib.contextmanager
def threads_that_sleep() -> Iterator[None]:
    """Makes idle threads sleep: PyTorch's if it is imported meanwhile, and those of the sessions that are opened.

    By default they spin. Beside other work, that makes a model tens of times slower. No server is to inherit this.
    """
    is_set = _WAIT_POLICY in os.environ
    os.environ.setdefault(_WAIT_POLICY, "PASSIVE")
    try:
        yield
    finally:
        if not is_set:
            os.environ.pop(_WAIT_POLICY, None)


def is_busy() -> bool:
    """Tells whether other programs keep this one from its cores, by trying to use them all for a moment."""
    cores, block = usable_cores(), bytes(8 << 20)
    end, used = time.monotonic() + _PROBE_SECONDS, time.process_time()

    def work(_: int) -> None:
        while time.monotonic() < end:
            hashlib.sha256(block)  # It lets go of the interpreter's lock.

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(work, range(cores)))
    return time.process_time() - used < _QUIET_SHARE * cores * _PROBE_SECONDS


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Counts the cores that this process may use. A container sees all the host's, whatever its quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            return min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores
