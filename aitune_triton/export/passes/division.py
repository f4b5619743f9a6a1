"""Floor division, truncating division and remainders.

The exporter rounds the quotient first, so `1.0 // 0.1` is 10, where PyTorch gives 9. It divides integers in float32.
ONNX Runtime fails the whole batch, or the process, on an integer division by zero.
"""

from typing import Any

import torch

from .assertions import require
from .operands import Lowerings, is_integer, promoted

aten = torch.ops.aten


def _safe_divisor(divisor: torch.Tensor, given: Any) -> torch.Tensor:
    """Checks for zero, and puts 1 in place of 0 and of -1, by which the lowest integer cannot be divided."""
    if isinstance(given, int) and given not in (0, -1):
        return divisor
    require(divisor != 0, "an integer division by zero")
    return torch.where((divisor == 0) | (divisor == -1), 1, divisor)


def _crosses_zero(rest: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def _floor_divide(dividend: Any, divisor: Any) -> Any:
    a, b = promoted(dividend, divisor)
    if is_integer(a.dtype):
        quotient = aten.floor_divide.default(a, safe := _safe_divisor(b, divisor))
        return quotient if safe is b else torch.where(b == -1, -a, quotient)
    rest = torch.fmod(a, b)
    nearly_whole = (a - rest) / b - _crosses_zero(rest, b).to(a.dtype)
    whole = nearly_whole.floor()
    whole = whole + (nearly_whole - whole > 0.5).to(a.dtype)
    return whole if isinstance(divisor, int | float) and divisor else torch.where(b == 0, a / b, whole)


def _divide(dividend: Any, divisor: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return aten.floor_divide.default(dividend, divisor)
    if rounding_mode == "trunc" and is_integer(torch.result_type(dividend, divisor)):
        return aten.floor_divide.default(dividend - torch.fmod(dividend, divisor), divisor)
    quotient = torch.true_divide(dividend, divisor)
    return quotient.trunc() if rounding_mode else quotient


def _remainder(dividend: Any, divisor: Any) -> Any:
    a, b = promoted(dividend, divisor)
    if is_integer(a.dtype):
        return aten.remainder.Tensor(a, _safe_divisor(b, divisor))
    rest = torch.fmod(a, b)
    return torch.where(_crosses_zero(rest, b), rest + b, rest)


def _fmod(dividend: Any, divisor: Any) -> Any:
    a, b = promoted(dividend, divisor)
    if not is_integer(a.dtype):
        return aten.fmod.Tensor(a, b)
    rest = torch.remainder(a, divisor if isinstance(divisor, int) else b)
    return torch.where((rest != 0) & ((a < 0) ^ (b < 0)), rest - b, rest)


LOWERINGS: Lowerings = {
    **dict.fromkeys((aten.floor_divide.default, aten.floor_divide.Scalar), _floor_divide),
    **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide),
    **dict.fromkeys((aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor), _remainder),
    **dict.fromkeys((aten.fmod.Tensor, aten.fmod.Scalar), _fmod),
}
