"""Operators that only pick values, and whose translation is missing, or does arithmetic on them."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .operands import Lowerings

aten = torch.ops.aten


def _diagonal(x: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """Gathers a diagonal. The exporter multiplies by a mask and sums, which spreads inf and rounds large integers."""
    x = x.movedim((dim1, dim2), (-2, -1))
    (rows, columns), row, column = x.shape[-2:], max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(rows - row, columns - column), 0)
    places = torch.arange(length, device=x.device) * (columns + 1) + (row * columns + column)
    return x.flatten(-2).index_select(-1, places)


def _stable_sort(x: torch.Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> Any:
    """Lowers a stable sort to a plain one, as ONNX breaks ties by position."""
    return aten.sort.default(x, dim, descending)


def _topk(x: torch.Tensor, k: int, *options: Any) -> Any:
    """Lowers `topk` of a tensor of rank 0, as ONNX needs an axis."""
    return NotImplemented if x.ndim or k != 1 else (x.clone(), x.new_zeros((), dtype=torch.int64))


def _split(x: torch.Tensor, size: Any, dim: int = 0) -> Any:
    """Lowers a split into pieces of an open size, as by `chunk`. Their number is already a condition of the trace."""
    if isinstance(size, int):
        return NotImplemented
    count = int((x.shape[dim] + size - 1) // size)
    return [aten.slice.Tensor(x, dim, size * n, size * (n + 1) if n < count - 1 else None) for n in range(count)]


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    """Lowers a copy that broadcasts its source, which the exporter does not."""
    if statically_known_true(sym_eq(target.shape, source.shape)):
        return NotImplemented
    return source.to(target.dtype).expand(target.shape).clone()


def _where(condition: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> Any:
    """Lowers a choice between booleans, which ONNX Runtime cannot make."""
    if first.dtype == second.dtype == torch.bool:
        return (condition & first) | (~condition & second)
    return NotImplemented


def _masked_fill(x: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    if x.dtype != torch.bool:
        return NotImplemented
    return x | mask if value else x & ~mask


LOWERINGS: Lowerings = {
    **dict.fromkeys((aten.diagonal.default, aten.diagonal_copy.default), _diagonal),
    aten.trace.default: lambda x: x.diagonal().sum(),
    aten.topk.default: _topk,
    aten.sort.stable: _stable_sort,
    **dict.fromkeys((aten.split.Tensor, aten.unsafe_split.Tensor), _split),
    aten.copy.default: _copy,
    aten.where.self: _where,
    aten.masked_fill.Scalar: _masked_fill,
}
