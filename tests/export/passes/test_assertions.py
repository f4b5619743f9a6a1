import pytest
import torch
from torch import tensor

from aitune_triton.runtime.graphs.guard import UnprovenError
from tests.support.operators import served


def test_the_models_own_assertion_is_kept():
    def checked(x):
        torch._assert_async((x > 0).all(), "prices are positive")
        return x * 2

    with pytest.raises(UnprovenError, match="prices are positive"):
        served(checked, tensor([1.0, -1.0]))
