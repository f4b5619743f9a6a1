import pytest
from torch import tensor

from tests.support.operators import served


def test_small_values_of_a_sigmoid_keep_their_digits():
    assert served(lambda x: x.sigmoid().log(), tensor([-30.0, -17.0])).tolist() == pytest.approx([-30, -17])
