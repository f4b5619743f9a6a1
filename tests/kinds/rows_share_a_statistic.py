"""Each row is centred on the batch's mean, so requests must not be merged."""

import torch
from torch import nn


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        hidden = self.layer(x)
        return hidden - 0.5 * hidden.mean(0)


def load_model():
    return Centred()


def sample_inputs():
    return [torch.randn(3, 6)]


def requests():
    return [{"x": torch.randn(rows, 6) + rows} for rows in (1, 2, 5)]


EXPECT = {"graphs": 1, "merges": False, "says": "one mean over all rows"}
