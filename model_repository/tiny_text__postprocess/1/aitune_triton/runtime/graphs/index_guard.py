"""Raises on an index that is out of range before a kernel sees it.

On the CPU, PyTorch raises by itself. On CUDA the kernel asserts, and every later call of that process fails.
"""

import contextlib
import functools
import sys
import warnings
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
_LOOKUPS = {*_ALONG_AN_AXIS, *_INTO_A_TABLE, *_BY_SUBSCRIPT, *_BY_CLASS, "index_fill", "take", "put"}
# Under `inference_mode` these arrive whole.
_MADE_OF_LOOKUPS = {"take_along_dim", "cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"}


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
        _require_in_range(name, args)
        return func(*args, **(kwargs or {}))


def guarding_indices(device: str) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device == "cpu" else IndexGuard()  # type: ignore[no-untyped-call]


def guarding_probes() -> contextlib.AbstractContextManager[Any]:
    """For made-up calls. The model may be on a GPU, wherever its graphs will run."""
    return guarding_indices("cuda" if _gpu_is_in_use() else "cpu")


def _gpu_is_in_use() -> bool:
    return bool(torch.cuda.is_initialized())


def guard_kernels(dispatch_key: str = "CUDA") -> torch.library.Library:
    """The same for a process of our own: in every thread, and at no cost to other operators. Keep the result."""
    library = torch.library.Library("aten", "IMPL")

    def checked(name: str, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        _require_in_range(name, args)
        return kernel.call_boxed(keys, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of a kernel that is replaced.
        for operator in torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key):
            space, _, overload = operator.partition("::")
            if space == "aten" and (name := overload.partition(".")[0].strip("_")) in _LOOKUPS:
                kernel = functools.partial(checked, name, torch.library.get_kernel(operator, dispatch_key))
                library.impl(overload, kernel, dispatch_key, with_keyset=True)
    return library


def _require_in_range(name: str, args: Sequence[Any]) -> None:
    for index, least, length in _lookups(name, args):
        if index.numel():
            lowest, highest = torch.stack(index.aminmax()).tolist()
            if lowest < least or highest >= length:
                raise IndexError(f"an index is out of range: it must be from {least} to {length - 1}")


def _lookups(name: str, args: Sequence[Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each tensor of indices, its least valid value, and the length of what it indexes."""
    if name in _INTO_A_TABLE:
        yield args[1], 0, len(args[0])
    elif name in (*_ALONG_AN_AXIS, "index_fill"):
        length = args[0].shape[args[1]] if args[0].ndim else 1
        yield args[2], -length if name == "index_fill" else 0, length
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name == "one_hot":
        yield args[0], 0, args[1] if args[1:] and args[1] > 0 else sys.maxsize
    elif name in _BY_CLASS:
        yield args[1][args[1] != args[4]], 0, args[0].shape[min(args[0].ndim - 1, 1)]
    elif name in _BY_SUBSCRIPT:
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1
