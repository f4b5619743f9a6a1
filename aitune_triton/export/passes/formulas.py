"""Operators whose translation is a formula that overflows, or that misses a case."""

import math
from typing import Any

import torch

from .operands import Lowerings, has_minus_sign, promoted

aten = torch.ops.aten


def _as_floats(*operands: Any) -> list[torch.Tensor]:
    return [x if x.is_floating_point() else x.float() for x in promoted(*operands)]


def _atan2(rise: Any, run: Any) -> Any:
    y, x = _as_floats(rise, run)
    slope = torch.where(y == 0, y, y / x)
    slope = torch.where(y.isinf() & x.isinf(), torch.where((y < 0) ^ (x < 0), -1.0, 1.0).to(y.dtype), slope)
    half_turn = torch.where(has_minus_sign(y), -math.pi, math.pi).to(y.dtype)
    angle = torch.atan(slope)
    return torch.where(x.isnan(), x, torch.where(has_minus_sign(x), angle + half_turn, angle))


LOWERINGS: Lowerings = {aten.atan2.default: _atan2}
