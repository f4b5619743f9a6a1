import torch
from torch import tensor

from tests.support.operators import served


def test_a_number_keeps_its_digits_beside_float64():
    def with_numbers(x):
        filled = x.masked_fill(x > 0, 0.1), torch.full_like(x, 0.1), x.clamp(0.1, 0.7), x.new_full((2,), 0.1)
        return x % 0.3, x // 0.1, x == 0.3, x * 0.1 + 0.1, torch.where(x > 0, 0.1, x), *filled

    x = tensor([0.3, 0.6, -1.0, 2.5], dtype=torch.float64)
    assert [t.tolist() for t in served(with_numbers, x)] == [t.tolist() for t in with_numbers(x)]
