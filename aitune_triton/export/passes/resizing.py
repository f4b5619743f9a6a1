"""Resizing, with the source pixels that PyTorch picks.

PyTorch multiplies a position by in / out, and ONNX Runtime divides it by out / in: at some sizes the nearest pixel
differs. Given a scale, ONNX Runtime also works out the new size in float32, and PyTorch in float64.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...errors import AttemptFailedError
from .assertions import require
from .operands import Lowerings

aten = torch.ops.aten
_CUBIC = -0.75


def _axes(image: torch.Tensor, sizes: Any, scales: Any) -> list[tuple[int, Any, float | None]]:
    """Lists each axis with its new size and its scale. The last comes first, as it is the slowest to gather along."""
    scales = scales or [None] * (image.ndim - 2)
    sizes = sizes or [torch.sym_int(old * scale) for old, scale in zip(image.shape[2:], scales, strict=True)]
    for new, scale in zip(sizes, scales, strict=True):
        if scale and scale < 1 and not new > 0:  # Asking makes it a condition of the trace.
            raise AttemptFailedError("it resizes to nothing")
    return list(zip(range(2, image.ndim), sizes, scales, strict=True))[::-1]


def _number(value: Any, like: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device=like.device)


def _positions(size: Any, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(size, device=like.device).float()


def _step(image: torch.Tensor, old: Any, new: Any, scale: float | None) -> torch.Tensor:
    return _number(1 / scale, image) if scale else _number(old, image) / _number(new, image)


def _repeats_evenly(old: Any, new: Any, scale: float | None) -> bool:
    """Tells whether a resize is by a whole factor whose inverse does not round down.

    ONNX Runtime is right there, and fast.
    """
    factor = scale or (new / old if isinstance(old, int) and isinstance(new, int) else 0.5)
    return float(factor).is_integer() and float(np.float32(1 / factor)) * factor >= 1


def _nearest(image: torch.Tensor, sizes: Any, scales: Any, *, offset: float) -> Any:
    axes = _axes(image, sizes, scales)
    if not offset and all(_repeats_evenly(image.shape[axis], new, scale) for axis, new, scale in axes):
        return NotImplemented
    for axis, new, scale in axes:
        old = image.shape[axis]
        source = ((_positions(new, image) + offset) * _step(image, old, new, scale)).floor().long()
        source = torch.minimum(source, _number(old - 1, image, torch.int64))
        if scale and scale > 1 and not offset:
            _require_one_meaning(source, old, new)
        image = image.index_select(axis, source)
    return image


def _require_one_meaning(source: torch.Tensor, old: Any, new: Any) -> None:
    """Adds a check that PyTorch's kernels agree on this resize.

    Where a size stays or doubles, some of PyTorch's kernels ignore the scale and others do not.
    """
    old, new = _number(old, source, torch.int64), _number(new, source, torch.int64)
    positions = torch.arange(source.shape[0], device=source.device)
    is_even = (source * new <= positions * old) & (positions * old < (source + 1) * new)
    require(is_even.all() | ((new != old) & (new != old * 2)), "a resize on which PyTorch's kernels differ")


def _linear_weights(t: torch.Tensor) -> dict[int, torch.Tensor]:
    return {0: 1 - t, 1: t}


def _cubic_weights(t: torch.Tensor) -> dict[int, torch.Tensor]:
    def near(x: torch.Tensor) -> torch.Tensor:
        return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1

    def far(x: torch.Tensor) -> torch.Tensor:
        return ((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

    return {-1: far(t + 1), 0: near(t), 1: near(1 - t), 2: far(2 - t)}


def _interpolate(image: torch.Tensor, sizes: Any, align_corners: bool, scales: Any, *, weights: Any) -> Any:
    """Lowers a linear or cubic resize. The usual linear cases are left to ONNX's own resize, which is faster."""
    axes = _axes(image, sizes, scales)
    is_usual = all(float(scale).is_integer() or (scale == 0.5 and not align_corners) for scale in scales or ())
    if is_usual and weights is _linear_weights:
        return NotImplemented
    for axis, new, scale in axes:
        old, positions = image.shape[axis], _positions(new, image)
        if align_corners:
            source = positions * (_number(old - 1, image) / _number(new - 1, image).clamp(min=1))
        else:
            source = (positions + 0.5) * _step(image, old, new, scale) - 0.5
            source = source.clamp(min=0) if weights is _linear_weights else source
            if scale and 1 < scale < 2:
                require(_number(old, image) != _number(new, image), "a resize on which PyTorch's kernels differ")
        below, last = source.floor(), _number(old - 1, image, torch.int64)
        terms: Sequence[torch.Tensor] = [
            image.index_select(axis, torch.minimum((below.long() + shift).clamp(min=0), last))
            * weight.to(image.dtype).reshape(-1, *[1] * (image.ndim - axis - 1))
            for shift, weight in weights(source - below).items()
        ]
        image = functools.reduce(torch.add, terms)
    return image


def _overloads(*names: str) -> list[Any]:
    return [getattr(aten, name).vec for name in names]


LOWERINGS: Lowerings = {
    **dict.fromkeys(_overloads(*(f"upsample_nearest{n}d" for n in (1, 2, 3))), functools.partial(_nearest, offset=0)),
    **dict.fromkeys(
        _overloads(*(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3))), functools.partial(_nearest, offset=0.5)
    ),
    **dict.fromkeys(
        _overloads("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
        functools.partial(_interpolate, weights=_linear_weights),
    ),
    aten.upsample_bicubic2d.vec: functools.partial(_interpolate, weights=_cubic_weights),
}
