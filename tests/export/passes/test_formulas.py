import math

import pytest
import torch
from torch import tensor
from torch.nn import functional as F

from tests.support.operators import assert_as_pytorch, served


def test_angles_on_the_axes():
    angles = served(torch.atan2, tensor([0.0, -0.0, 0.0, 1.0]), tensor([-2.0, -2.0, 0.0, -0.0]))
    assert angles.tolist() == pytest.approx([math.pi, -math.pi, 0, math.pi / 2])


def test_formulas_at_the_ends_of_their_range():
    def formulas(x):
        return F.logsigmoid(x), torch.logaddexp(x, x * 2), x.abs().log1p(), x.expm1(), (1 / (x - x)).clamp(min=0)

    assert_as_pytorch(formulas, tensor([-120.0, 60.0, 1e-9, -3e-3]))


def test_a_scatter_takes_the_mean():
    def pooled(x, groups):
        return torch.zeros(2).scatter_reduce(0, groups, x, "mean", include_self=False)

    assert served(pooled, tensor([1.0, 2.0, 6.0]), tensor([0, 1, 1])).tolist() == [1, 4]


def test_the_angle_of_a_real_number_is_that_of_this_pytorch():
    numbers = tensor([-0.0, 0.0, -2.0, 2.0])
    torch.testing.assert_close(served(torch.angle, numbers), numbers.angle())


@pytest.mark.parametrize(("bins", "low", "high"), [(10, -10, 10), (7, 0.1, 0.8), (60, 0, 59)])
def test_a_histogram_counts_values_at_the_edges_as_pytorch_does(bins, low, high):
    def count(x):
        return torch.histc(x, bins, low, high)

    edges = torch.linspace(low, high, bins + 1)
    numbers = torch.cat([edges, edges.nextafter(edges - 1), edges.nextafter(edges + 1), edges - 1e-8])
    assert served(count, numbers).tolist() == count(numbers).tolist()
