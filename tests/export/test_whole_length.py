import pytest
import torch
from torch import nn

from aitune_triton.export.whole_length import may_read_whole_length


def in_full_precision(function):
    def wrapped(positions, length):
        with torch.autocast("cpu", enabled=False):
            return function(positions, length)

    return wrapped


HARMLESS = {
    "the given positions": lambda positions, _: positions,
    "counted positions": lambda _, length: torch.arange(length)[None] + 2,
    "a sum of those before": lambda positions, _: torch.ones_like(positions).cumsum(1),
    "a threshold on each position": lambda positions, _: (positions // 8192).clamp(min=1),
    "a constant of their dtype": lambda positions, _: positions + positions.new_ones(()),
    "a sine, outside autocast": in_full_precision(lambda positions, _: positions.float().sin()),
}
HARMFUL = {
    "the length as a tensor": lambda positions, length: positions / torch.full((1,), length).clamp(min=8192),
    "the length, in their dtype": lambda positions, length: positions / positions.new_full((), length).clamp(min=8192),
    "the length as a number": lambda positions, length: positions * (1 + length // 8192),
    "a comparison of the length": lambda positions, length: positions + (positions * 0 + length > 8192),
    "the largest position": lambda positions, _: positions / positions.max().clamp(min=8192),
    "the last position": lambda positions, _: positions / positions[:, -1:].clamp(min=8192),
    "the same, outside autocast": in_full_precision(lambda positions, _: positions / positions.max().clamp(min=8192)),
    "counting down": lambda _, length: torch.arange(length, 0, -1)[None].clamp(min=8192),
    "positions reversed": lambda positions, _: positions.flip(1).clamp(min=8192),
    "a sum over a square": lambda _, length: torch.ones(1, length, length).sum(-1).clamp(min=8192),
    "a product over a square": lambda _, n: (torch.ones(1, n, n) @ torch.ones(1, n, 1))[..., 0].clamp(min=8192),
    "a softmax over positions": lambda positions, _: (positions * 0.0).softmax(1).clamp(max=1 / 8192),
    "the end of a table": lambda _, length: torch.arange(1 << 20).clamp(max=99)[None, -length:],
}


class Layer(nn.Module):
    def __init__(self, encode):
        super().__init__()
        self.table, self.encode = nn.Embedding(9, 4), encode

    def forward(self, ids, positions):
        hidden = self.table(ids) + self.encode(positions, ids.shape[1])[..., None]
        return nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True)[:, -1] * 2


@pytest.mark.parametrize("name", [*HARMLESS, *HARMFUL])
def test_only_a_trace_that_cannot_read_the_whole_length_passes(name):
    inputs = torch.zeros(1, 5, dtype=torch.int64), torch.arange(5)[None]
    program = torch.export.export(
        Layer((HARMLESS | HARMFUL)[name]), inputs, dynamic_shapes=[{1: torch.export.Dim.AUTO}] * 2
    )
    assert may_read_whole_length(program.graph, program.graph.find_nodes(op="placeholder")[-2:]) == (name in HARMFUL)
