"""Which models get lookahead."""

import argparse

import pytest
import torch
from torch import nn

from tests.support.modules import tuned


class Decoder(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.table, self.result = nn.Embedding(9, 2), result

    def forward(self, ids, cache):
        new = self.table(ids)
        cache.keys = (torch.cat([*cache.keys, new], 1),)
        return self.result(new, cache.keys[0])


def run(model, ids):
    cache = argparse.Namespace(keys=())
    return torch.cat([model(tokens[None], cache) for tokens in (ids, ids[:1], ids[-1:])])


def first_graph(result, folder):
    samples = [torch.randint(9, (length,)) for length in (3, 8)]
    (module,) = tuned(Decoder(result), samples, folder, steps={"run": run}, layout="glue").modules
    (graph,) = (graph for graph in module.graphs if graph.chunking)
    return graph


def test_a_causal_model_gets_it_up_to_the_length_that_was_tried(tmp_path):
    graph = first_graph(lambda new, keys: (new + keys[:, :1])[:, -1:].sin(), tmp_path)
    assert graph.lookahead.most == 4096
    assert graph.sizes.endswith("with lookahead up to 4096")


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (lambda new, keys: (new + keys.mean(1, True))[:, -1:].sin(), "give other outputs than one at a time"),
        (lambda new, keys: keys.mean(1, True), "gives no result for each of several tokens"),
    ],
    ids=["only the last result is right", "there is only one result"],
)
def test_the_report_says_why_another_does_not(result, reason, tmp_path):
    graph = first_graph(result, tmp_path)
    assert graph.lookahead is None
    assert graph.notes[-1].endswith(reason)
