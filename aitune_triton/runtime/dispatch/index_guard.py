"""Raises on an index that is out of range before a kernel sees it.

On the CPU, PyTorch raises by itself. On CUDA the kernel asserts, and every later call of that process fails.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ALONG_AN_AXIS = {
    "index_select",
    "gather",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_add",
    "index_copy",
    "index_reduce",
}
_INTO_A_TABLE = {"embedding", "embedding_bag", "embedding_bag_forward_only"}
_BY_SUBSCRIPT = {"index", "index_put", "index_put_impl"}
_BY_CLASS = {"nll_loss_forward", "nll_loss2d_forward"}
# Under `inference_mode` these arrive whole.
_MADE_OF_LOOKUPS = {"one_hot", "take_along_dim", "cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"}


class IndexGuard(TorchDispatchMode):
    """It waits for the device at each lookup, so it is for calls that may be wrong, not for those that must be fast."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if name in _MADE_OF_LOOKUPS:
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        for index, least, length in _lookups(name, args):
            if index.numel() and not least <= index.min() <= index.max() < length:
                raise IndexError(f"an index is out of range: it must be from {least} to {length - 1}")
        return func(*args, **(kwargs or {}))


def guarding_indices(device: str) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device == "cpu" else IndexGuard()  # type: ignore[no-untyped-call]


def guarding_probes() -> contextlib.AbstractContextManager[Any]:
    """For made-up calls. The model may be on a GPU, wherever its graphs will run."""
    return guarding_indices("cuda" if _gpu_is_in_use() else "cpu")


def _gpu_is_in_use() -> bool:
    return torch.cuda.is_initialized()


def _lookups(name: str, args: Sequence[Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each tensor of indices, its least valid value, and the length of what it indexes."""
    if name in _INTO_A_TABLE:
        yield args[1], 0, len(args[0])
    elif name in (*_ALONG_AN_AXIS, "index_fill"):
        length = args[0].shape[args[1]] if args[0].ndim else 1
        yield args[2], -length if name == "index_fill" else 0, length
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name in _BY_CLASS:
        yield args[1][args[1] != args[4]], 0, args[0].shape[min(args[0].ndim - 1, 1)]
    elif name in _BY_SUBSCRIPT:
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1
