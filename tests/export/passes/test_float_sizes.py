import math

from tests.support.operators import assert_at_widths


def test_arithmetic_on_sizes_is_pythons():
    def arithmetic(x):
        return x + math.ceil(x.shape[1] * 0.3) + math.floor(x.shape[1] * 0.7) * 1e3

    assert_at_widths(arithmetic, (2, 7), range(2, 200))
