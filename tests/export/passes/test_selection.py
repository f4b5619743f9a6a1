import torch
from torch import tensor

from tests.support.operators import assert_as_pytorch, assert_at_widths


def test_values_are_picked_without_arithmetic():
    def pick(x):
        ordered = x.remainder(2).sort(stable=True, descending=True).indices
        return x.diagonal(1), ordered, torch.empty_like(x).copy_(x[:, :1]), torch.where(x > 3, x > 4, x < 2)

    assert_as_pytorch(pick, tensor([[1, 2**60 + 1, 3], [4, 5, 2**55 + 1]]))


def test_chunks_of_an_open_axis():
    assert_at_widths(lambda x: [part + 1 for part in x.chunk(2, 1)], (2, 7), [4, 5, 30])
