"""Attention with a row that may see nothing, under both kinds of mask. No sample has such a row."""

import torch
from torch import nn


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)

    def forward(self, x, keep):
        heads = self.project(x).unflatten(2, (2, 2)).transpose(1, 2)
        mask = keep[:, None, None]
        bias = torch.zeros(mask.shape).masked_fill(~mask, float("-inf"))
        attend = nn.functional.scaled_dot_product_attention
        return attend(heads, heads, heads, mask), attend(heads, heads, heads, bias, scale=0.3)


def load_model():
    return Attend()


def call(*lengths):
    return {
        "x": torch.randn(len(lengths), max(lengths), 4),
        "keep": torch.arange(max(lengths)) < torch.tensor([lengths]).T,
    }


def sample_inputs():
    return [call(2, 1), call(8)]


def requests():
    return [call(0, 5), call(3), call(8, 0, 0)]


EXPECT = {"graphs": 1, "merges": True}
