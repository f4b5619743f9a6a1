from torch import tensor

from tests.support.operators import served


def test_a_float_minus_an_integer_mask():
    assert served(lambda mask: (1.0 - mask) * -1e4, tensor([1, 0])).tolist() == [0, -1e4]
