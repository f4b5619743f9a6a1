import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from aitune_triton.runtime.graphs.guard import UnprovenError
from benchmarks.operators.path import Exported

ROWS = [(0, 0)]


def test_a_nan_that_a_maximum_would_swallow_is_declined_row_by_row():
    graph = Exported(lambda x: (x / x.sum(1, keepdim=True)).amax(1), torch.ones(2, 3), open_axes=ROWS)
    assert graph(torch.tensor([[1.0, 3.0, 0.0]])).tolist() == [0.75]
    assert not graph.checks.fails_together
    with pytest.raises(UnprovenError, match=r"the values of 'x.0' lead to NaN"):
        graph(torch.zeros(1, 3))


def test_a_network_is_checked_once():
    graph = Exported(lambda x: ((x.sqrt().relu() - 1).relu() - 1).amax(1), torch.ones(2, 3))
    assert [node.op_type for node in onnx.load_from_string(graph.file_bytes).graph.node].count("IsNaN") == 1


def test_a_nan_is_passed_on_where_rows_cannot_be_told_apart():
    graph = Exported(lambda x: x.sqrt().flatten().relu(), torch.ones(2, 2), open_axes=ROWS)
    assert not graph.checks.messages
    assert graph(torch.tensor([[4.0, -1.0]])).isnan().tolist() == [False, True]


def test_a_mask_of_minus_inf_may_meet_a_maximum():
    graph = Exported(lambda x: x.masked_fill(x > 5, float("-inf")).amax(1), torch.ones(2, 2))
    assert graph(torch.tensor([[1.0, 9.0], [9.0, 9.0]])).tolist() == [1, float("-inf")]


def test_ordinary_layers_get_no_check():
    layers = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(1), nn.LayerNorm(4))

    def network(x, mask):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        x = F.scaled_dot_product_attention(x, x, x, mask)
        return F.normalize(x, dim=-1).relu()

    assert not Exported(network, torch.ones(2, 4, 4), torch.ones(2, 1, 4, dtype=torch.bool)).checks.messages
    assert not Exported(layers, torch.ones(2, 4, 4)).checks.messages
