"""Each lowering, on the values where the exporter's own translation is wrong."""

import math

import pytest
import torch
from torch.nn import functional as F

from aitune_triton.errors import AttemptFailedError
from aitune_triton.runtime.graphs.guard import UnprovenError
from benchmarks.operators.path import Exported

tensor = torch.tensor


def served(function, *tensors):
    """The graph is made from other values than those that it is asked about."""
    return Exported(function, *map(torch.ones_like, tensors))(*tensors)


def assert_as_pytorch(function, *tensors):
    torch.testing.assert_close(served(function, *tensors), function(*tensors), rtol=1e-4, atol=0, equal_nan=True)


def assert_at_widths(function, shape, widths):
    graph = Exported(function, torch.ones(shape), open_axes=[(0, len(shape) - 1)])
    for width in widths:
        x = torch.rand(*shape[:-1], width, generator=torch.Generator().manual_seed(width))
        torch.testing.assert_close(graph(x), function(x), rtol=1e-3, atol=1e-4)


def test_floats_are_divided_before_the_quotient_is_rounded():
    quotient, rest = served(lambda x: (x // 0.1, x % -3), tensor([1.0, 2.5, -27283186.0]))
    assert quotient[:2].tolist() == [9, 24]
    assert rest.tolist() == [-2, -0.5, -1]


def test_a_number_keeps_its_digits_beside_float64():
    def with_numbers(x):
        filled = x.masked_fill(x > 0, 0.1), torch.full_like(x, 0.1), x.clamp(0.1, 0.7), x.new_full((2,), 0.1)
        return x % 0.3, x // 0.1, x == 0.3, x * 0.1 + 0.1, torch.where(x > 0, 0.1, x), *filled

    x = tensor([0.3, 0.6, -1.0, 2.5], dtype=torch.float64)
    assert [t.tolist() for t in served(with_numbers, x)] == [t.tolist() for t in with_numbers(x)]


def test_large_integers_are_divided_exactly():
    def divide(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")

    assert_as_pytorch(divide, tensor([2**62 + 1, -(2**55) - 3, 7, -7]), tensor([3, 7, -1, -2]))


def test_an_integer_division_by_zero_is_declined():
    with pytest.raises(UnprovenError, match=r"the values of 'x.1' lead to an integer division by zero"):
        served(torch.floor_divide, tensor([4, 4]), tensor([2, 0]))


def test_sums_and_small_powers_of_large_integers_are_exact():
    total, cubes = served(lambda x: (x.sum(), (x % 2**20) ** 3), tensor([2**60 + 1, 2**55 + 2**20 - 1]))
    assert total.item() == 2**60 + 2**55 + 2**20
    assert cubes.tolist() == [1, (2**20 - 1) ** 3]


def test_a_power_of_integers_is_declined_where_it_would_be_rounded():
    graph = Exported(lambda n: 3**n, tensor([1, 2]))
    assert graph(tensor([0, 30])).tolist() == [1, 3**30]
    with pytest.raises(UnprovenError, match="a power of integers"):
        graph(tensor([0, 39]))


def test_a_float_minus_an_integer_mask():
    assert served(lambda mask: (1.0 - mask) * -1e4, tensor([1, 0])).tolist() == [0, -1e4]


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


def test_small_values_of_a_sigmoid_keep_their_digits():
    assert served(lambda x: x.sigmoid().log(), tensor([-30.0, -17.0])).tolist() == pytest.approx([-30, -17])


def test_values_are_picked_without_arithmetic():
    def pick(x):
        ordered = x.remainder(2).sort(stable=True, descending=True).indices
        return x.diagonal(1), ordered, torch.empty_like(x).copy_(x[:, :1]), torch.where(x > 3, x > 4, x < 2)

    assert_as_pytorch(pick, tensor([[1, 2**60 + 1, 3], [4, 5, 2**55 + 1]]))


def test_chunks_of_an_open_axis():
    assert_at_widths(lambda x: [part + 1 for part in x.chunk(2, 1)], (2, 7), [4, 5, 30])


def test_a_nearest_resize_picks_pytorchs_pixel_at_every_width():
    assert_at_widths(lambda x: F.interpolate(x, size=(2, 224)), (1, 1, 2, 100), range(100, 301))


def test_a_scale_gives_pytorchs_size_at_every_width():
    assert_at_widths(lambda x: F.interpolate(x, scale_factor=0.7, mode="linear"), (1, 2, 9), range(2, 200))


def test_arithmetic_on_sizes_is_pythons():
    def arithmetic(x):
        return x + math.ceil(x.shape[1] * 0.3) + math.floor(x.shape[1] * 0.7) * 1e3, x + (9 - x.shape[1]) // 2

    assert_at_widths(arithmetic, (2, 7), range(2, 200))


def test_a_long_sum_does_not_drift():
    graph = Exported(lambda x: x.mean(0), torch.ones(5, 2), open_axes=[(0, 0)])
    assert graph(torch.full((1_000_000, 2), 0.1)).tolist() == pytest.approx([0.1, 0.1])


def test_a_fourier_transform_of_a_constant_has_one_peak():
    spectrum = served(lambda x: torch.view_as_real(torch.fft.rfft(x)), torch.full((31,), 1000.0))
    assert spectrum[0, 0] == 31000
    assert spectrum[1:].abs().max() < 1e-4


def test_values_that_pytorch_rejects_are_declined():
    with pytest.raises(UnprovenError, match="a class that does not exist"):
        served(F.cross_entropy, torch.zeros(2, 3), tensor([0, -1]))


def test_the_models_own_assertion_is_kept():
    def checked(x):
        torch._assert_async((x > 0).all(), "prices are positive")
        return x * 2

    with pytest.raises(UnprovenError, match="prices are positive"):
        served(checked, tensor([1.0, -1.0]))


@pytest.mark.parametrize(
    ("function", "example", "reason"),
    [
        (torch.prod, tensor([2, 3]), "`prod` of integers"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=3), torch.ones(1, 2, 2), "`avg_pool2d` with a divisor"),
    ],
)
def test_an_operator_without_a_faithful_form_is_not_exported(function, example, reason):
    with pytest.raises(AttemptFailedError, match=reason):
        Exported(function, example)
