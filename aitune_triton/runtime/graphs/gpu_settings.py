"""What PyTorch has to be told on a GPU, in a build and on the server alike."""

import contextlib
from collections.abc import Iterator

import torch

from ..values.device_names import gpu_index
from .index_guard import guarding_probes

_LARGE_BYTES = 1 << 20
_for_good = contextlib.ExitStack()
_workers_gpu: int | None = None


def set_up_worker(device: str) -> None:
    """Sets up a process whose model is loaded, and may be on a GPU wherever its graphs run."""
    global _workers_gpu
    _workers_gpu = gpu_index(device)
    _for_good.enter_context(working_on(device))
    _for_good.enter_context(guarding_probes())


def set_up_request_thread() -> None:
    """Makes plain `cuda` mean the worker's GPU in the calling thread. Each new thread starts on the first GPU."""
    if _workers_gpu is not None:
        torch.cuda.set_device(_workers_gpu)


def require_working_gpu() -> None:
    """Raises if a kernel has failed an assertion, after which every CUDA call of this process fails."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def is_large(storage: torch.UntypedStorage) -> bool:
    return storage.nbytes() >= _LARGE_BYTES


def large_ones_on_host(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """Keeps large weights off the GPU, as the `map_location` of a step that reads none.

    They stay mapped from the file, and so take no memory.
    """
    return storage if is_large(storage) else None


@contextlib.contextmanager
def working_on(device: str) -> Iterator[None]:
    """Makes plain `cuda` mean that GPU in this thread, and keeps convolutions of fp32 in fp32."""
    with contextlib.nullcontext() if device == "cpu" else torch.cuda.device(device), without_tf32():
        yield


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Turns off cuDNN's TF32, whose errors pass fp32's tolerance. No graph could be held to such an answer."""
    cudnn = torch.backends.cudnn
    try:
        was_allowed = cudnn.allow_tf32
    except RuntimeError:  # The user has chosen through `fp32_precision`, after which this flag cannot be read.
        was_allowed = False
    as_they_are = dict.fromkeys(("enabled", "benchmark", "benchmark_limit", "deterministic", "fp32_precision"))
    with cudnn.flags(allow_tf32=False, **as_they_are) if was_allowed else contextlib.nullcontext():
        yield
