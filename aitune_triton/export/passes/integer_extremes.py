"""The least and the greatest of 64-bit integers, by comparisons.

In ONNX Runtime 1.22 to 1.28, which Triton's images have, `Min`, `Max`, `Clip`, `Sign`, `ReduceMin` and `ReduceMax`
take 3,000,000,000 to be less than 1: where two numbers have the same upper half, they give the lower halves a sign.
`Less`, `Greater`, `ArgMin` and `ArgMax` are right.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .operands import Lowerings, promoted

aten = torch.ops.aten
Finder = Callable[..., torch.Tensor]
"""`torch.argmin` or `torch.argmax`."""


def _clamp(x: torch.Tensor, min: Any = None, max: Any = None) -> Any:
    bounds = [(is_past, bound) for is_past, bound in ((torch.lt, min), (torch.gt, max)) if bound is not None]
    dtypes = [torch.result_type(x, bound) for _, bound in bounds]
    if not dtypes or functools.reduce(torch.promote_types, dtypes) != torch.int64:
        return NotImplemented
    for is_past, bound in bounds:
        value, limit = promoted(x.long(), bound.long() if isinstance(bound, torch.Tensor) else bound)
        x = torch.where(is_past(value, limit), limit, value)
    return x


def _of_two(side: str) -> Callable[..., Any]:
    """Returns the lowering of an operator that holds one operand to the other as that bound of a clamp."""

    def lower(first: torch.Tensor, second: Any) -> Any:
        return _clamp(first, **{side: second})

    return lower


def _sign(x: torch.Tensor) -> Any:
    return (x > 0).long() - (x < 0).long() if x.dtype == torch.int64 else NotImplemented


def _with_place(find: Finder, x: torch.Tensor, dim: int, keepdim: bool = False) -> Any:
    if x.dtype != torch.int64 or not x.ndim:
        return NotImplemented
    place = find(x, dim, keepdim=True)
    value = x.gather(dim, place)
    return (value, place) if keepdim else (value.squeeze(dim), place.squeeze(dim))


def _over_axes(find: Finder, x: torch.Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    if x.dtype != torch.int64 or not x.ndim:
        return NotImplemented
    for axis in sorted({axis % x.ndim for axis in dim or range(x.ndim)}, reverse=True):
        x, _ = _with_place(find, x, axis, keepdim)
    return x


LOWERINGS: Lowerings = {
    **dict.fromkeys((aten.clamp.default, aten.clamp.Tensor), _clamp),
    **dict.fromkeys((aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor), _of_two("min")),
    **dict.fromkeys((aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor), _of_two("max")),
    aten.hardtanh.default: lambda x, low=-1, high=1: (
        _clamp(x, int(low), int(high)) if x.dtype == torch.int64 else NotImplemented
    ),
    aten.relu6.default: lambda x: _clamp(x, 0, 6),
    aten.relu.default: lambda x: _clamp(x, 0),
    aten.sign.default: _sign,
    **dict.fromkeys((aten.amax.default, aten.max.default), functools.partial(_over_axes, torch.argmax)),
    **dict.fromkeys((aten.amin.default, aten.min.default), functools.partial(_over_axes, torch.argmin)),
    aten.max.dim: functools.partial(_with_place, torch.argmax),
    aten.min.dim: functools.partial(_with_place, torch.argmin),
}
