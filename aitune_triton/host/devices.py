"""The CPU and the GPUs. A device is named as in PyTorch: `cpu` or `cuda:N`."""

from collections.abc import Callable

from ..errors import MissingError
from ..runtime.values.device_names import gpu_index


def gpu_count() -> int:
    """`device_count()` may ask only the driver's management library, and so count GPUs that CUDA cannot start."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpu_name(device: str) -> str | None:
    """With its compute capability, which is what ties a TensorRT plan to it."""
    import torch

    if (gpu_index(device) or 0) >= gpu_count():
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"


def wait_for_gpu() -> None:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def cuda_seconds(work: Callable[[], object]) -> float:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def choose_device(asked: str) -> str:
    count = gpu_count()
    if asked == "cpu" or (asked == "auto" and not count):
        return "cpu"
    index = 0 if asked == "auto" else gpu_index(asked) or 0
    if index >= count:
        advice = "Install an NVIDIA driver and a CUDA build of PyTorch" if not count else "Choose a lower number"
        raise MissingError(f"--device {asked} needs a GPU, and PyTorch sees {count}. {advice}, or use --device cpu.")
    return f"cuda:{index}"
