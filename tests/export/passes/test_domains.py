import pytest
import torch
from torch import tensor
from torch.nn import functional as F

from aitune_triton.runtime.graphs.guard import UnprovenError
from tests.support.operators import served


def test_values_that_pytorch_rejects_are_declined():
    with pytest.raises(UnprovenError, match="a class that does not exist"):
        served(F.cross_entropy, torch.zeros(2, 3), tensor([0, -1]))
