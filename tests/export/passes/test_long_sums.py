import pytest
import torch

from benchmarks.operators.path import Exported


def test_a_long_sum_does_not_drift():
    graph = Exported(lambda x: x.mean(0), torch.ones(5, 2), open_axes=[(0, 0)])
    assert graph(torch.full((1_000_000, 2), 0.1)).tolist() == pytest.approx([0.1, 0.1])
