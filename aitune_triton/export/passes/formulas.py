"""Operators whose translation is a formula that overflows, or that misses a case."""

import functools
import math
from typing import Any

import torch

from .assertions import require
from .operands import Lowerings, has_minus_sign, promoted

aten = torch.ops.aten
_SMALL = 1e-2
"""Below it, adding 1 would cost more digits than three terms of a series do."""
_MINUS_ZERO_HAS_AN_ANGLE = bool(torch.tensor(-0.0).angle())
"""It is 0 in PyTorch 2.13, and pi in 2.16."""


def _as_float(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.float()


def _as_floats(*operands: Any) -> list[torch.Tensor]:
    return list(map(_as_float, promoted(*operands)))


def _atan2(rise: Any, run: Any) -> Any:
    y, x = _as_floats(rise, run)
    slope = torch.where(y == 0, y, y / x)
    slope = torch.where(y.isinf() & x.isinf(), torch.where((y < 0) ^ (x < 0), -1.0, 1.0).to(y.dtype), slope)
    half_turn = torch.where(has_minus_sign(y), -math.pi, math.pi).to(y.dtype)
    angle = torch.atan(slope)
    return torch.where(x.isnan(), x, torch.where(has_minus_sign(x), angle + half_turn, angle))


def _log_sigmoid(x: torch.Tensor) -> Any:
    return torch.where(x < 0, x, 0) - torch.log1p(torch.exp(-x.abs()))


def _log_add_exp(first: Any, second: Any, *, base: float) -> Any:
    if first.is_complex():
        return NotImplemented
    a, b = _as_floats(first, second)
    distance = torch.where(a == b, 0, (a - b).abs())
    return torch.where(a > b, a, b) + torch.log1p(torch.exp(distance * -math.log(base))) / math.log(base)


def _log1p(x: torch.Tensor) -> Any:
    x = _as_float(x)
    return torch.where(x.abs() < _SMALL, x * (1 - x * (0.5 - x / 3)), torch.log(x + 1))


def _expm1(x: torch.Tensor) -> Any:
    x = _as_float(x)
    return torch.where(x.abs() < _SMALL, x * (1 + x * (0.5 + x / 6)), torch.exp(x) - 1)


def _clamp(x: torch.Tensor, min: Any = None, max: Any = None) -> Any:
    """Lowers a clamp with one bound. ONNX takes the largest float for a missing bound, so inf would become finite."""
    if (min is None) == (max is None) or not x.is_floating_point():
        return NotImplemented
    return torch.maximum(*promoted(x, min)) if max is None else torch.minimum(*promoted(x, max))


def _heaviside(x: torch.Tensor, values: torch.Tensor) -> Any:
    return torch.where(x == 0, values, (x > 0).to(x.dtype)) if x.is_floating_point() else NotImplemented


def _angle(x: torch.Tensor) -> Any:
    if x.is_complex():
        return torch.atan2(*torch.view_as_real(x).unbind(-1)[::-1])
    x = _as_float(x)
    is_negative = has_minus_sign(x) if _MINUS_ZERO_HAS_AN_ANGLE else x < 0
    return torch.where(x.isnan(), x, is_negative.to(x.dtype) * math.pi)


def _signbit(x: torch.Tensor) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    require(~x.isnan(), "the sign of a NaN")
    return has_minus_sign(x)


def _scatter_mean(x: torch.Tensor, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True) -> Any:
    """Lowers a scatter that takes the mean. The exporter keeps the last value instead."""
    if reduce != "mean":
        return NotImplemented
    total = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    count = torch.ones_like(x).scatter_reduce(dim, index, torch.ones_like(source), "sum", include_self=include_self)
    return total / count if x.is_floating_point() else total // count


def _vector_norm(x: torch.Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    """Lowers a norm over all axes. The exporter ignores `keepdim` where no axis is given."""
    if dim is not None or not keepdim:
        return NotImplemented
    return aten.linalg_vector_norm.default(x, ord, **options).reshape([1] * x.ndim)


def _histc(x: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """Finds each value's bin by PyTorch's arithmetic. The exporter compares with the edges, which rounds otherwise."""
    if min == max or not x.is_floating_point():
        return NotImplemented
    column = x.reshape(-1, 1)
    low, high = (column.new_full((), end) for end in (min, max))
    place = torch.floor((column - low) * bins / (high - low))
    is_in_bin = torch.where(place == bins, bins - 1, place) == torch.arange(bins, dtype=x.dtype, device=x.device)
    return (is_in_bin & (column >= low) & (column <= high)).to(x.dtype).sum(0)


LOWERINGS: Lowerings = {
    aten.atan2.default: _atan2,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logaddexp.default: functools.partial(_log_add_exp, base=math.e),
    aten.logaddexp2.default: functools.partial(_log_add_exp, base=2),
    aten.log1p.default: _log1p,
    aten.expm1.default: _expm1,
    aten.clamp.default: _clamp,
    aten.clamp_min.default: lambda x, min: _clamp(x, min=min),
    aten.clamp_max.default: lambda x, max: _clamp(x, max=max),
    aten.heaviside.default: _heaviside,
    aten.angle.default: _angle,
    aten.histc.default: _histc,
    aten.scatter_reduce.two: _scatter_mean,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.signbit.default: _signbit,
}
