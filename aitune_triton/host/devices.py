"""The CPU and the GPUs. A device is named as in PyTorch: `cpu` or `cuda:N`."""

import collections
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ..errors import MissingError
from ..runtime.values.device_names import gpu_index

if TYPE_CHECKING:
    import torch


def gpu_count() -> int:
    """Counts the GPUs that CUDA can start. `device_count()` alone may ask only the driver's management library."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpu_name(device: str) -> str | None:
    """Names a GPU with its compute capability, which is what ties a TensorRT plan to it."""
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
    """Times some work up to the end of the last kernel that it launched."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def device_of(modules: Iterable["torch.nn.Module"]) -> str:
    """Returns the GPU that holds most of these modules' weights, or `cpu` if none holds any."""
    held: collections.Counter[str] = collections.Counter()
    for module in modules:
        for weight in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if weight.is_cuda:
                held[str(weight.device)] += weight.numel()
    return max(held, key=held.__getitem__, default="cpu")


def device_choices(asked: str, model_device: str | None = None) -> list[str]:
    """Returns the devices that a value of `--device` stands for, the preferred one first. `auto` follows the model."""
    if asked == "cpu":
        return ["cpu"]
    count = gpu_count()
    if asked == "auto":
        if model_device not in (None, "cpu"):
            return [str(model_device)]
        return ["cpu", "cuda:0"] if count else ["cpu"]
    index = gpu_index(asked) or 0
    if index >= count:
        advice = "Install an NVIDIA driver and a CUDA build of PyTorch" if not count else "Choose a lower number"
        raise MissingError(f"--device {asked} needs a GPU, and PyTorch sees {count}. {advice}, or use --device cpu.")
    return [f"cuda:{index}"]


def hide_gpus() -> None:
    """Keeps this process and its children from seeing any GPU. It has no effect once CUDA has started."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
