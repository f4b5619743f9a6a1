"""The module writes one slot of a tensor that it is given, at a position that is a Python number."""

import torch
from torch import nn


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, slots, position):
        slots[:, position] = self.layer(x)
        x.mul_(0.5)
        return slots.sum(1)


def load_model():
    return Writer()


def run(model, x):
    slots, total = torch.zeros(len(x), 9, 4), 0
    for position in range(9):
        total = total + model(x, slots, position)
    return total, slots, x


def sample_inputs():
    return [torch.randn(2, 4)]


def requests():
    return [{"x": torch.randn(rows, 4)} for rows in (1, 5)]


EXPECT = {"graphs": 1}
