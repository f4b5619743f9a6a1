"""Some requests change a tuned module's attribute for the length of a call. No sample does."""

import torch
from torch import nn


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.temperature = nn.Linear(3, 3), 1.0

    def forward(self, x):
        return self.layer(x) / self.temperature


def load_model():
    return Tempered()


def run(model, x, mode):
    if mode != 7:
        return model(x)
    usual, model.temperature = model.temperature, 4.0
    result = model(x)
    model.temperature = usual
    return result


def sample_inputs():
    return [{"x": torch.randn(2, 3), "mode": 1}]


def requests():
    return [{"x": torch.randn(2, 3), "mode": mode} for mode in (1, 7, 1)]


EXPECT = {"layout": "glue", "graphs": 1}
