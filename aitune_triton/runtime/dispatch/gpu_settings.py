"""What PyTorch has to be told on a GPU, in a build and on the server alike."""

import contextlib
from collections.abc import Iterator

import torch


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
    if was_allowed:
        cudnn.allow_tf32 = False
    try:
        yield
    finally:
        if was_allowed:
            cudnn.allow_tf32 = True
