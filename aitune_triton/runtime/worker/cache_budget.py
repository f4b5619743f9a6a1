"""Works out how much memory one instance may use for caches."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

BUDGET_VARIABLE = "AITUNE_TRITON_CACHE_MIB"
PREFIX_CACHE_VARIABLE = "AITUNE_TRITON_PREFIX_CACHE"

_SHARE_OF_MEMORY = 4
_SHARE_OF_PREFIXES = 4
"""One part in so many: of the memory, and of the budget."""


@dataclass(frozen=True)
class CacheBudget:
    """The bytes for the requests in flight, and those for the prefix cache."""

    requests: int
    prefixes: int


def cache_budget(device: str, instances: int, environment: Mapping[str, str] = os.environ) -> CacheBudget:
    """Returns the budget that the environment sets, or else one instance's part of a share of the memory."""
    if given := environment.get(BUDGET_VARIABLE):
        if not (given.isdecimal() and int(given)):
            raise ValueError(f"{BUDGET_VARIABLE} must be a whole number from 1 up, not {given!r}")
        total = int(given) << 20
    else:
        memory = usable_memory()
        if device != "cpu":
            memory = min(memory, torch.cuda.get_device_properties(device).total_memory)
        total = memory // _SHARE_OF_MEMORY // instances
    switch = environment.get(PREFIX_CACHE_VARIABLE) or "1"
    if switch not in ("0", "1"):
        raise ValueError(f"{PREFIX_CACHE_VARIABLE} must be 0 or 1, not {switch!r}")
    prefixes = total // _SHARE_OF_PREFIXES if switch == "1" else 0
    return CacheBudget(total - prefixes, prefixes)


def usable_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns the bytes of the machine's memory, or the container's limit if that is less."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # The file holds "max" where there is no limit.
            memory = min(memory, int((cgroup / name).read_text()))
    return memory
