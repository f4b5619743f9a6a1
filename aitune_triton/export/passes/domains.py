"""Operators whose translation answers where PyTorch raises, or overflows where PyTorch does not."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .assertions import require
from .operands import Lowerings, promoted

aten = torch.ops.aten
_IGNORED_CLASS = -100
_FARTHEST_SAMPLE = 1e4
_GRID_SAMPLERS = (aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
_SHIFTS = [
    *(op for both in (aten.__lshift__, aten.__rshift__) for op in (both.Tensor, both.Scalar)),
    *(op for both in (aten.bitwise_left_shift, aten.bitwise_right_shift) for op in (both.Tensor, both.Tensor_Scalar)),
    *(both.Scalar_Tensor for both in (aten.bitwise_left_shift, aten.bitwise_right_shift)),
]


def _within(good: Callable[..., Any], what_else: str) -> Callable[..., Any]:
    def check(*args: Any, **_: Any) -> Any:
        if isinstance(found := good(*args), torch.Tensor):
            require(found, what_else)
        return NotImplemented

    return check


def _is_fraction(x: Any) -> Any:
    return (x >= 0) & (x <= 1)


def _is_place_in(indices: torch.Tensor, sizes: Any) -> torch.Tensor:
    return (indices >= 0) & (indices < math.prod(sizes))


def _are_classes(scores: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    """Tells whether each target is a class. `rest` is the weight, the reduction and the class to ignore."""
    ignored = rest[2] if len(rest) > 2 else _IGNORED_CLASS
    classes = scores.shape[1 if scores.ndim > 1 else 0]
    return not target.is_floating_point() and _is_place_in(target, [classes]) | (target == ignored)


def _are_bags(table: torch.Tensor, places: torch.Tensor, starts: torch.Tensor, *rest: Any) -> torch.Tensor:
    are_in_order = (starts[:1] == 0).all() & (starts[1:] >= starts[:-1]).all() & (starts <= places.numel()).all()
    return are_in_order & _is_place_in(places, table.shape[:1]).all()


def _sampling_nearby(operator: Any) -> Callable[..., Any]:
    """Adds a check of a grid. What fails it never reaches the kernel, which ends the process in ONNX Runtime 1.24."""

    def sample(image: torch.Tensor, grid: torch.Tensor, *options: Any) -> Any:
        is_near = grid.abs() < _FARTHEST_SAMPLE
        require(is_near, "a sample far outside the image")
        return operator(image, torch.where(is_near, grid, 0), *options)

    return sample


def _stays_in_the_bits(value: Any, places: Any) -> Any:
    """Tells whether a shift is by fewer places than there are bits. ONNX Runtime 1.24 takes the remainder."""
    value, given = promoted(value, places)
    bits = value.dtype.itemsize * 8
    return (isinstance(places, int) and 0 <= places < bits) or _is_place_in(given, [bits])


def _with_finite_result(operator: Any) -> Callable[..., Any]:
    """Adds a check that a variance is finite. PyTorch squares in float64, and takes the mean in the same pass."""

    def check(*args: Any, **options: Any) -> Any:
        result = operator(*args, **options)
        require((result if isinstance(result, torch.Tensor) else result[0]).isfinite(), "a variance that is not finite")
        return result

    return check


_check_classes = _within(_are_classes, "a class that does not exist")
_check_bags = _within(_are_bags, "bags that are out of order, or past the end of a table")
_check_quantile = _within(lambda _, q, *rest: _is_fraction(q), "a quantile outside 0 to 1")
_check_shift = _within(_stays_in_the_bits, "a shift by a negative number, or past all bits")
_check_unpooling = _within(lambda _, places, sizes, *rest: _is_place_in(places, sizes), "an index past the end")

LOWERINGS: Lowerings = {
    **dict.fromkeys((aten.nll_loss.default, aten.nll_loss_nd.default, aten.cross_entropy_loss.default), _check_classes),
    **dict.fromkeys((aten.embedding_bag.default, aten.embedding_bag.padding_idx), _check_bags),
    **{op: _sampling_nearby(op) for op in _GRID_SAMPLERS},
    **dict.fromkeys(_SHIFTS, _check_shift),
    aten.repeat_interleave.Tensor: _within(lambda repeats: repeats >= 0, "a negative number of repeats"),
    aten.quantile.default: _check_quantile,
    aten.nanquantile.default: _check_quantile,
    aten.max_unpool2d.default: _check_unpooling,
    aten.max_unpool3d.default: _check_unpooling,
    aten.bincount.default: _within(lambda x, *rest: x >= 0, "a count of negative numbers"),
    aten.take_along_dim.default: _within(
        lambda x, places, dim=None: dim is None and _is_place_in(places, x.shape), "an index past the end"
    ),
    aten.binary_cross_entropy.default: _within(
        lambda x, target, *rest: _is_fraction(x) & _is_fraction(target), "a probability outside 0 to 1"
    ),
    **{op: _with_finite_result(op) for op in (aten.std.correction, aten.std_mean.correction, aten.var_mean.correction)},
}
