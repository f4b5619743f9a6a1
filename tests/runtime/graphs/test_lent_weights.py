import pytest
import torch
from torch import nn

from aitune_triton.runtime.graphs.lent_weights import find_weights, lending, save_weight


@pytest.fixture
def found_for(tmp_path):
    def find(module, weight):
        with lending(module):
            (found,) = find_weights({save_weight(weight, tmp_path / "graph")}, tmp_path / "graph").values()
        return found

    return find


def test_a_graph_reads_the_modules_own_weight_only_if_it_is_the_one_that_was_compiled(found_for):
    layer = nn.Linear(128, 128)
    compiled = layer.weight.detach().clone()
    assert found_for(layer, compiled) is layer.weight
    assert found_for(layer, layer.bias.detach()) is not layer.bias
    assert found_for(layer, compiled.T.contiguous().T) is not layer.weight
    with torch.no_grad():
        layer.weight[77, 3] += 1
    assert torch.equal(found_for(layer, compiled), compiled)


def test_graphs_share_the_weights_that_no_module_lends(found_for):
    weight = torch.randn(128, 128)
    assert found_for(None, weight) is found_for(None, weight)
