"""What lowerings need in order to treat plain numbers and tensors of mixed dtypes as PyTorch does."""

from collections.abc import Callable
from typing import Any

import torch

Lowerings = dict[Any, Callable[..., Any]]


def promoted(*operands: Any) -> list[torch.Tensor]:
    """Returns two operands as tensors of the dtype in which PyTorch combines them."""
    dtype = torch.result_type(*operands)
    device = next(operand.device for operand in operands if isinstance(operand, torch.Tensor))
    return [
        operand.to(dtype)
        if isinstance(operand, torch.Tensor)
        else torch.scalar_tensor(operand, dtype=dtype, device=device)
        for operand in operands
    ]


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def has_minus_sign(x: torch.Tensor) -> torch.Tensor:
    """Tells which elements are negative, -0.0 included."""
    return (x < 0) | (torch.ones_like(x) / x < 0)
