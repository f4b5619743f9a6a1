"""Sums that may be long.

On the CPU, ONNX Runtime adds float32 terms one after another, so a million of them can be off by a percent. PyTorch
adds them in a tree, or in float64. GPUs add in a tree too.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .operands import Lowerings

aten = torch.ops.aten
_LONGEST_SAFE = 1 << 15
_LANES = 4
"""Along the last axis, at least this many sums run side by side."""


def _may_be_long(x: torch.Tensor, axes: Any, longest: int = _LONGEST_SAFE) -> bool:
    axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    is_at_risk = x.dtype == torch.float32 and x.device.type == "cpu" and x.ndim > 0
    return is_at_risk and not statically_known_true(math.prod(x.shape[axis] for axis in axes) <= longest)


def _in_float64(operator: Any, place_of_axes: int = 0) -> Callable[..., Any]:
    def lower(x: torch.Tensor, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
        axes = args[place_of_axes] if len(args) > place_of_axes else None
        if dtype not in (None, torch.float32) or not _may_be_long(x, axes):
            return NotImplemented
        return operator(x.double(), *args, **options).float()

    return lower


def _standardized(x: torch.Tensor, axes: list[int], eps: float) -> torch.Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean(axes, keepdim=True) + eps)


def _group_norm(x: torch.Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    grouped = x.reshape(x.shape[0], groups, -1)
    if not _may_be_long(grouped, 2, _LONGEST_SAFE * _LANES):
        return NotImplemented
    result = _standardized(grouped, [2], eps).reshape(x.shape)
    by_channel = (-1, *[1] * (x.ndim - 2))
    result = result if weight is None else result * weight.reshape(by_channel)
    return result if bias is None else result + bias.reshape(by_channel)


def _layer_norm(x: torch.Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    axes = list(range(-len(shape), 0))
    if not _may_be_long(x, axes):
        return NotImplemented
    result = _standardized(x, axes, eps)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


def _instance_norm(x: torch.Tensor, weight: Any, bias: Any, mean: Any, _: Any, is_own: bool, *rest: Any) -> Any:
    """Lowers an instance norm to a group norm. `rest` is the momentum, epsilon and a flag for cuDNN."""
    return _group_norm(x, x.shape[1], weight, bias, rest[1]) if is_own and mean is None else NotImplemented


LOWERINGS: Lowerings = {
    **{op: _in_float64(op) for op in (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)},
    **{op: _in_float64(op) for op in (aten.cumsum.default, aten.var.correction)},
    aten.group_norm.default: _group_norm,
    aten.layer_norm.default: _layer_norm,
    aten.instance_norm.default: _instance_norm,
    aten.linalg_vector_norm.default: _in_float64(aten.linalg_vector_norm.default, place_of_axes=1),
}
