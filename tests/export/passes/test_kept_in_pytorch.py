import pytest
import torch
from torch import tensor
from torch.nn import functional as F

from aitune_triton.errors import AttemptFailedError
from benchmarks.operators.path import Exported


@pytest.mark.parametrize(
    ("function", "example", "reason"),
    [
        (torch.prod, tensor([2, 3]), "`prod` of integers"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=3), torch.ones(1, 2, 2), "`avg_pool2d` with a divisor"),
        (torch.nn.ConvTranspose1d(1, 1, 2, 2, output_padding=2, dilation=3), torch.ones(1, 1, 3), "a whole stride"),
        (lambda x: torch.logit(x, 0.6), torch.ones(3), "`logit` with bounds that cross"),
    ],
)
def test_an_operator_without_a_faithful_form_is_not_exported(function, example, reason):
    with pytest.raises(AttemptFailedError, match=reason):
        Exported(function, example)


def test_an_output_padding_within_each_stride_is_exported():
    layer, x = torch.nn.ConvTranspose2d(1, 1, 3, (2, 1), output_padding=(1, 0)), torch.rand(1, 1, 3, 3)
    torch.testing.assert_close(Exported(layer, x)(x), layer(x))
