"""Whether this machine can run compiled code. An instruction that the CPU lacks would end the process."""

import functools
import importlib.metadata
import platform
import re
from pathlib import Path

from ..specs import Needs
from ..values.device_names import gpu_index


def why_unmet(needs: Needs | None, device: str) -> str | None:
    """Says what this machine lacks to run some compiled code, or returns None."""
    if needs is None:
        return None
    if needs.machine not in (None, platform.machine()):
        return f"it was compiled for {needs.machine}, and this machine is {platform.machine()}"
    if lacking := sorted(set(needs.cpu_flags) - cpu_flags()):
        return f"it was compiled for a CPU with {', '.join(lacking)}, which this one lacks"
    if needs.torch is not None and needs.torch != torch_version():
        return f"it was compiled for PyTorch {needs.torch}, and this is {torch_version()}"
    if needs.gpu is not None and needs.gpu != (present := compute_capability(device)):
        return f"it was compiled for a GPU of compute capability {needs.gpu}, and here there is {present or 'none'}"
    return None


@functools.cache
def cpu_flags() -> frozenset[str]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return frozenset(listed[1].split() if listed else ())


def torch_version() -> str:
    """Returns PyTorch's version less its build: the CPU's and CUDA's of one version load the same code."""
    return importlib.metadata.version("torch").partition("+")[0]


def compute_capability(device: str) -> str | None:
    if (index := gpu_index(device)) is None:
        return None
    import torch

    is_present = torch.cuda.is_available() and index < torch.cuda.device_count()
    return "{}.{}".format(*torch.cuda.get_device_capability(index)) if is_present else None
