"""Keeps integer arithmetic exact for values larger than any sample's, such as timestamps and hashes.

ONNX Runtime reduces integers in float64.
"""

from collections.abc import Callable
from typing import Any

import torch

from .operands import Lowerings

aten = torch.ops.aten
_HALF = 1 << 32


def _sum_in_halves(operator: Any) -> Callable[..., Any]:
    def lower(x: torch.Tensor, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
        if x.dtype != torch.int64 or dtype not in (None, torch.int64):
            return NotImplemented
        low, high = (operator(half, *args, **options) for half in (x % _HALF, x // _HALF))
        return high * _HALF + low

    return lower


LOWERINGS: Lowerings = {op: _sum_in_halves(op) for op in (aten.sum.default, aten.sum.dim_IntList)}
