"""Which sizes and numbers get a graph."""

import pytest
import torch
from torch import nn

from tests.support.modules import assert_graphs_answer, in_graphs, tuned


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.positions, self.function = nn.Linear(4, 4), nn.Embedding(50, 4), function

    def forward(self, x, *more):
        return self.function(self, self.linear(x), *more)


def lengths(*sizes):
    return [(torch.randn(2, size, 4),) for size in sizes]


def test_a_graph_takes_sizes_far_from_the_samples(tmp_path):
    net = Net(lambda _, x: x.cumsum(1).tanh())
    tuning = tuned(net, lengths(5, 9), tmp_path, layout="glue")
    (graph,) = tuning.modules[0].graphs
    assert "x.shape[1] from 1 up (proven to 1152)" in graph.sizes
    assert_graphs_answer(net, tuning, [*lengths(1, 3000), (torch.randn(40, 2, 4),)])


def test_past_the_models_own_limit_the_error_is_pytorchs(tmp_path):
    net = Net(lambda net, x: x + net.positions(torch.arange(x.shape[1])))
    tuning = tuned(net, lengths(5, 9), tmp_path, layout="glue")
    assert tuning.modules[0].graphs[0].contract.proven[0][1] == (1, 50)
    assert_graphs_answer(net, tuning, lengths(50))
    with in_graphs(net, tuning), pytest.raises(IndexError):
        net(*lengths(51)[0])


def test_a_branch_beyond_the_samples_and_one_between_them_get_graphs(tmp_path):
    net = Net(lambda _, x: x * 2 if x.shape[1] > 100 else -x if 11 <= x.shape[1] <= 12 else x)
    tuning = tuned(net, lengths(5, 40), tmp_path)
    assert (tuning.layout, len(tuning.modules[0].graphs)) == ("glue", 4)
    assert_graphs_answer(net, tuning, lengths(10, 11, 12, 13, 100, 101, 5000))


def test_a_branch_that_no_probe_reaches_still_rules_out_an_ensemble(tmp_path):
    net = Net(lambda _, x: -x if x.shape[1] > 100_000 else x)
    tuning = tuned(net, lengths(5, 9), tmp_path)
    assert tuning.layout == "glue"
    assert "x.shape[1] <= 100000" in tuning.layout_reason


def test_numbers_are_not_held_to_those_of_the_samples(tmp_path):
    net = Net(lambda _, x, shift, scale: (x + shift if shift < 4 else x - shift) * scale)
    x = torch.randn(2, 3, 4)
    tuning = tuned(net, [(x, 2, 0.5), (x, 3, 1.5)], tmp_path)
    assert_graphs_answer(net, tuning, [(x, 0, -7.0), (x, 4, 0.001), (x, 900, 40.0)])


def test_a_python_loop_over_a_length_gives_way_to_the_children(tmp_path):
    net = Net(lambda _, x: sum(x[:, step] * step for step in range(x.shape[1])))
    tuning = tuned(net, lengths(5, 9), tmp_path, layout="glue")
    assert "fixes the size of axis 1" in tuning.left_in_pytorch[""]
    assert [module.path for module in tuning.modules] == ["linear"]
