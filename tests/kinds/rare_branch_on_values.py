"""No sample is large enough for the second branch, which one large neighbour would send a whole batch down."""

import torch
from torch import nn


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.calm, self.loud = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.loud(x / 1e6) if x.max() > 1e6 else self.calm(x)


def load_model():
    return Guarded()


def sample_inputs():
    return [torch.randn(2, 3)]


def requests():
    return [{"x": torch.randn(1, 3)}, {"x": torch.full((1, 3), 3e6)}, {"x": torch.randn(4, 3)}]


EXPECT = {"layout": "glue", "graphs": 1}
