"""A Python number that becomes a float64 tensor. The exporter rounds it to float32 on the way."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from .operands import Lowerings, promoted

op: Any = opset18
aten = torch.ops.aten


def _scalar_tensor(number: Any, dtype: int = -1, layout: Any = "", device: Any = "", pin_memory: Any = False) -> Any:
    wanted = ir.DataType.FLOAT if dtype == -1 else ir.DataType(dtype)
    if isinstance(number, float) and wanted == ir.DataType.DOUBLE:
        return op.Constant(value=ir.tensor(number, dtype=ir.DataType.DOUBLE))
    return op.Cast(number, to=wanted)


def _filling(operator: Any) -> Callable[..., Any]:
    """Returns the lowering of an operator whose last argument is the number that it fills a tensor with."""

    def lower(*args: Any, **options: Any) -> Any:
        *rest, number = args
        dtype = options.get("dtype") or getattr(args[0], "dtype", None)
        if dtype != torch.float64 or not isinstance(number, float):
            return NotImplemented
        return operator(*rest, 1, **options) * number

    return lower


def _masked_fill(x: torch.Tensor, mask: torch.Tensor, number: Any) -> Any:
    return torch.where(mask, promoted(x, number)[1], x) if x.dtype == torch.float64 else NotImplemented


def _clamp(x: torch.Tensor, min: Any = None, max: Any = None) -> Any:
    if x.dtype != torch.float64 or min is None or max is None:
        return NotImplemented
    return torch.minimum(*promoted(torch.maximum(*promoted(x, min)), max))


LOWERINGS: Lowerings = {
    **{full: _filling(full) for full in (aten.full.default, aten.full_like.default, aten.new_full.default)},
    aten.masked_fill.Scalar: _masked_fill,
    aten.clamp.default: _clamp,
}
TRANSLATIONS = {aten.scalar_tensor.default: _scalar_tensor}
