"""What PyTorch has to be told on a GPU, in a build and on the server alike."""

import contextlib
from collections.abc import Iterator

import torch

from .index_guard import guard_kernels

_LARGE_BYTES = 1 << 20
_for_good = contextlib.ExitStack()


def set_up_worker(device: str) -> None:
    """Once the model is loaded, which may have put it on a GPU wherever its graphs run."""
    _for_good.enter_context(working_on(device))
    if device != "cpu" or torch.cuda.is_initialized():
        _for_good.callback(guard_kernels()._destroy)


def is_large(storage: torch.UntypedStorage) -> bool:
    return storage.nbytes() >= _LARGE_BYTES


def large_ones_on_host(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """A `map_location` for a step that reads no weights. They stay mapped from the file, and so take no memory."""
    return storage if is_large(storage) else None


@contextlib.contextmanager
def working_on(device: str) -> Iterator[None]:
    """Plain `cuda` then means that GPU, and convolutions in fp32 are in fp32."""
    with contextlib.nullcontext() if device == "cpu" else torch.cuda.device(device), without_tf32():
        yield


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN uses it by default, with errors past fp32's tolerance. No graph could then be held to PyTorch's answer."""
    cudnn = torch.backends.cudnn
    try:
        was_allowed = cudnn.allow_tf32
    except RuntimeError:  # The user has chosen through `fp32_precision`, after which this flag cannot be read.
        was_allowed = False
    as_they_are = dict.fromkeys(("enabled", "benchmark", "benchmark_limit", "deterministic", "fp32_precision"))
    with cudnn.flags(allow_tf32=False, **as_they_are) if was_allowed else contextlib.nullcontext():
        yield
