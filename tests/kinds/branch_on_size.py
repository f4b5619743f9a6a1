"""Odd and even lengths take different paths."""

import torch
from torch import nn


class Halver(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        if x.shape[1] % 2:
            x = nn.functional.pad(x, (0, 0, 0, 1), value=1.0)
        return self.layer(x[:, ::2] - x[:, 1::2])


def load_model():
    return Halver()


def sample_inputs():
    return [torch.randn(2, length, 3) for length in (4, 14)]


def requests():
    return [{"x": torch.randn(rows, length, 3)} for rows, length in ((1, 5), (2, 6), (3, 13), (1, 1), (1, 40))]


EXPECT = {"layout": "glue", "graphs": 2}
