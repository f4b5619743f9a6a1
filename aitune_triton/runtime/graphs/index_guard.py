"""Raises on an index that is out of range before a kernel sees it.

On the CPU, PyTorch raises by itself. On CUDA the kernel asserts, and every later call of that process fails.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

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


class _KernelGuard:
    """Replaces the kernels of lookups for as long as anyone holds it. Other operators cost what they did."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._library: torch.library.Library | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders and (dispatch_key := _key_of_gpu_kernels()):
                self._library = _guard_kernels(dispatch_key)
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders and self._library is not None:
                self._library._destroy()
                self._library = None


_guard = _KernelGuard()


def guarding_probes() -> contextlib.AbstractContextManager[None]:
    """Checks the indices of every lookup on a GPU, in all threads. Each check waits for the GPU once."""
    return _guard


def _key_of_gpu_kernels() -> str | None:
    return "CUDA" if torch.cuda.is_available() else None


def _guard_kernels(dispatch_key: str) -> torch.library.Library:
    """Registers a checking kernel in front of each lookup's own, until the result is destroyed."""
    library = torch.library.Library("aten", "IMPL")

    def checked(name: str, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        # While a CUDA graph is captured, no kernel runs, and a wait would be an error.
        if not (args[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            _require_in_range(name, args)
        return kernel.call_boxed(keys, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of a kernel that is replaced.
        for operator, name in _lookup_operators(dispatch_key):
            kernel = functools.partial(checked, name, torch.library.get_kernel(operator, dispatch_key))
            library.impl(operator.removeprefix("aten::"), kernel, dispatch_key, with_keyset=True)
    return library


@functools.cache
def _lookup_operators(dispatch_key: str) -> list[tuple[str, str]]:
    """Lists the overloads of lookups that have a kernel of their own there, each with its bare name."""
    found = []
    for operator in torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key):
        space, _, overload = operator.partition("::")
        if space == "aten" and (name := overload.partition(".")[0].strip("_")) in _LOOKUPS:
            found.append((operator, name))
    return found


def _require_in_range(name: str, args: Sequence[Any]) -> None:
    for index, least, length in _lookups(name, args):
        if index.numel():
            lowest, highest = torch.stack(index.aminmax()).tolist()
            if lowest < least or highest >= length:
                raise IndexError(f"an index is out of range: it must be from {least} to {length - 1}")


def _lookups(name: str, args: Sequence[Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Yields each tensor of indices, its least valid value, and the length of what it indexes."""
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
