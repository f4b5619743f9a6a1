"""The values and sizes that an operator is tried on, beyond those of its samples."""

import math
import random

import torch

_FLOATS = {
    "edges": (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 2.0, -2.0, 3.0, -3.0, 6.0, 0.1, 0.3, 20.0, math.pi),
    "ties": (0.0, 1.0, -1.0),
    "zeros": (0.0,),
}
_INTEGERS = {"edges": (0, 1, -1, 2, -2, 3, -7, 10, 64), "ties": (0, 1), "zeros": (0,)}
KINDS = ("shuffled", "edges", "ties", "zeros", "tenths", "negative", "wide", "offset", "tiny", "large", "extreme")


def varied(tensor, kind):
    shape = tensor.shape
    if kind == "shuffled":
        return tensor.flatten()[torch.randperm(tensor.numel())].reshape(shape)
    if tensor.dtype == torch.bool:
        return torch.rand(shape) < {"zeros": 0, "large": 1}.get(kind, 0.5)
    if choices := (_FLOATS if tensor.is_floating_point() else _INTEGERS).get(kind):
        return torch.tensor(choices, dtype=tensor.dtype)[torch.randint(len(choices), shape)]
    return (_floats if tensor.is_floating_point() else _integers)(shape, kind).to(tensor.dtype)


def _floats(shape, kind):
    normal = torch.randn(shape)
    return {
        "tenths": (normal * 30).round() / 10,
        "negative": -normal.abs() - 1,
        "wide": normal * 60,
        "offset": normal + 100,
        "tiny": normal * 1e-9,
        "large": normal * 1e7,
        "extreme": normal * 10 ** (torch.rand(shape) * 60 - 30),
    }[kind]


def _integers(shape, kind):
    low, high = {
        "tenths": (1, 5),
        "negative": (-5, 0),
        "wide": (-100, 100),
        "offset": (2**55, 2**55 + 9),
        "tiny": (1, 3),
        "large": (-(2**33), 2**33),
        "extreme": (-(2**62), 2**62),
    }[kind]
    return torch.randint(low, high, shape)


def poisoned(tensor, with_nan):
    """A dividend and a divisor, both finite, whose quotient is the tensor with some inf, and some NaN if asked."""
    is_hit = torch.rand(tensor.shape) < random.choice((0.05, 0.3, 0.9))
    dividend = tensor.masked_fill(is_hit & (torch.rand(tensor.shape) < 0.7), 0) if with_nan else tensor
    return dividend, (~is_hit).to(tensor.dtype)


def other_sizes(sizes, is_long):
    """A new size for each of these. A long one shows how errors add up."""
    new = {size: random.choice((size, random.randint(1, 6), random.randint(2, 40))) for size in sizes}
    if is_long:
        new = {size: size for size in sizes} | {random.choice(sizes): random.choice((257, 5000, 70_001))}
    return new


def resized(tensor, shape):
    """Filled with its own values, which the operator is known to accept."""
    return tensor.flatten()[torch.randint(tensor.numel(), shape)]
