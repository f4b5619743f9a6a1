"""The trace leaves the length open, and the exporter then fixes it."""

import torch
from torch import nn


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(1, 2, 1)

    def forward(self, x):
        return nn.functional.adaptive_avg_pool2d(self.layer(x), (1, 3)).flatten(1)


def load_model():
    return Pooled()


def sample_inputs():
    return [torch.randn(2, 1, 2, length) for length in (6, 18)]


def requests():
    return [{"x": torch.randn(2, 1, 2, length)} for length in range(6, 19)]


EXPECT = {"graphs": 1, "layout": "glue"}
