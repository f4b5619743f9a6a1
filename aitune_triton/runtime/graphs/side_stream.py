"""Lets a backend that has a CUDA stream of its own work in order with PyTorch, while the host waits for neither."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def in_order_with_pytorch(stream: torch.cuda.Stream) -> Iterator[None]:
    """Makes what is queued on `stream` meanwhile run after PyTorch's earlier work, and before its later work.

    So PyTorch may reuse the memory of an input as soon as this has ended.
    """
    pytorchs = torch.cuda.current_stream(stream.device)
    stream.wait_stream(pytorchs)
    try:
        yield
    finally:
        pytorchs.wait_stream(stream)


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Moves a tensor without a wait where that is safe: CUDA has read pageable memory when the call returns."""
    return tensor.detach().to(device, non_blocking=device.type == "cuda" and not tensor.is_pinned())
