import pytest
import torch

from benchmarks.operators.path import Exported


def test_a_long_sum_does_not_drift():
    graph = Exported(lambda x: x.mean(0), torch.ones(5, 2), open_axes=[(0, 0)])
    assert graph(torch.full((1_000_000, 2), 0.1)).tolist() == pytest.approx([0.1, 0.1])


def test_a_long_layer_norm_takes_its_sums_in_float64():
    x = torch.rand(1, 100_000) + 3
    graph = Exported(lambda x: torch.layer_norm(x, x.shape[1:]), x)
    torch.testing.assert_close(graph(x), torch.layer_norm(x, x.shape[1:]), rtol=1e-4, atol=1e-4)
    assert b"LayerNormalization" not in graph.file_bytes
