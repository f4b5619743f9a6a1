import pytest
import torch
from torch import tensor

from aitune_triton.runtime.graphs.guard import UnprovenError
from tests.support.operators import assert_as_pytorch, served


def test_floats_are_divided_before_the_quotient_is_rounded():
    quotient, rest = served(lambda x: (x // 0.1, x % -3), tensor([1.0, 2.5, -27283186.0]))
    assert quotient[:2].tolist() == [9, 24]
    assert rest.tolist() == [-2, -0.5, -1]


def test_large_integers_are_divided_exactly():
    def divide(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")

    assert_as_pytorch(divide, tensor([2**62 + 1, -(2**55) - 3, 7, -7]), tensor([3, 7, -1, -2]))


def test_an_integer_division_by_zero_is_declined():
    with pytest.raises(UnprovenError, match=r"the values of 'x.1' lead to an integer division by zero"):
        served(torch.floor_divide, tensor([4, 4]), tensor([2, 0]))
