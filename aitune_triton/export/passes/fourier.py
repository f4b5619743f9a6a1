"""Fourier transforms, in float64. ONNX Runtime's float32 ones lose many more digits than PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch

from ..torch_compat.exporter_stages import FOURIER_TRANSFORMS
from .operands import Lowerings


def _with_parts_as(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.view_as_complex(torch.view_as_real(x).to(dtype)) if x.is_complex() else x.to(dtype)


def _in_float64(transform: Any) -> Callable[..., Any]:
    def lower(x: torch.Tensor, *args: Any) -> Any:
        if x.dtype not in (torch.float32, torch.complex64):
            return NotImplemented
        return _with_parts_as(transform(_with_parts_as(x, torch.float64), *args), torch.float32)

    return lower


LOWERINGS: Lowerings = {transform: _in_float64(transform) for transform in FOURIER_TRANSFORMS}
