"""Arithmetic between an integer tensor and a float, as in `1.0 - mask`.

PyTorch's own decomposition leaves the tensor an integer, which the exporter then cannot translate.
"""

from collections.abc import Callable
from typing import Any

import torch

from .operands import Lowerings, promoted

aten = torch.ops.aten


def _promoting(operator: Any) -> Callable[..., Any]:
    def lower(first: Any, second: Any, *rest: Any, **options: Any) -> Any:
        dtype = torch.result_type(first, second)
        if all(getattr(operand, "dtype", dtype) == dtype for operand in (first, second)):
            return NotImplemented
        operands = (x.to(dtype) if isinstance(x, torch.Tensor) else x for x in (first, second))
        return operator(*operands, *rest, **options)

    return lower


def _reverse_subtract(tensor: torch.Tensor, other: Any, alpha: Any = 1) -> Any:
    first, second = promoted(other, tensor)
    return torch.sub(first, second, alpha=alpha)


LOWERINGS: Lowerings = {
    **dict.fromkeys((aten.rsub.Scalar, aten.rsub.Tensor), _reverse_subtract),
    **{op: _promoting(op) for op in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.pow.Tensor_Tensor)},
}
