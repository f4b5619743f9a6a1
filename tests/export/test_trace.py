"""Tracing leaves a model as it was."""

import torch
from torch import nn

from tests.support.modules import assert_graphs_answer, tuned


class Scaled(nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.linear, self.factors = nn.Linear(4, 4), factors

    def forward(self, x):
        return self.linear(x) * self.factors[0]


def test_modules_that_share_a_list_still_do_and_run_in_a_graph(tmp_path):
    factors = [2.0]
    model = nn.Sequential(Scaled(factors), Scaled(factors))
    tuning = tuned(model, [torch.randn(rows, 4) for rows in (1, 2)], tmp_path, layout="glue")
    assert model[0].factors is model[1].factors is factors
    assert not any("stay in PyTorch" in note for note in tuning.notes)
    assert_graphs_answer(model, tuning, [(torch.randn(3, 4),)])
