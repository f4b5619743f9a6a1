"""Keeps integer arithmetic exact for values larger than any sample's, such as timestamps and hashes.

ONNX Runtime sums integers, and raises them to a power, in float64.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .assertions import require
from .operands import Lowerings, is_integer, promoted

aten = torch.ops.aten
_HALF = 1 << 32
_MAX_FACTORS = 8


def _sum_in_halves(operator: Any) -> Callable[..., Any]:
    def lower(x: torch.Tensor, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
        if x.dtype != torch.int64 or dtype not in (None, torch.int64):
            return NotImplemented
        low, high = (operator(half, *args, **options) for half in (x % _HALF, x // _HALF))
        return high * _HALF + low

    return lower


def _power(base: Any, exponent: Any) -> Any:
    dtype = torch.result_type(base, exponent)
    if not is_integer(dtype):
        return NotImplemented
    if isinstance(exponent, int) and 0 < exponent <= _MAX_FACTORS:
        return functools.reduce(torch.mul, [base.to(dtype)] * exponent) * 1
    base, exponent = promoted(base, exponent)
    estimate = aten.pow.Tensor_Tensor(base.float(), exponent.float()).abs()
    is_exact = (estimate < min(2.0**52, torch.iinfo(dtype).max * 0.99)) & (exponent >= 0) & (exponent < _HALF // 2 - 1)
    require(is_exact, "a power of integers that is too large, or has a negative exponent")
    return aten.pow.Tensor_Tensor(base, exponent)


LOWERINGS: Lowerings = {
    **{op: _sum_in_halves(op) for op in (aten.sum.default, aten.sum.dim_IntList)},
    **dict.fromkeys((aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar), _power),
}
