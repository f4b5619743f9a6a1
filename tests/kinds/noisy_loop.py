"""A loop whose length is a request value, with a doubled batch, a Python number that varies, and random noise."""

import torch
from torch import nn


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, state, time, level):
        return torch.sin(self.layer(state) + time * 0.1 + level)


def load_model():
    return Step()


def run(model, start, steps, weight):
    state = start + torch.randn_like(start)
    for index in range(steps):
        plain, steered = model(torch.cat([state, -state]), index / steps, torch.tensor(index)).chunk(2)
        state = state - 0.2 * (plain + weight * steered)
    return state


def call(rows, steps, weight):
    return {"start": torch.randn(rows, 4), "steps": steps, "weight": weight}


def sample_inputs():
    return [call(1, 3, 1.5), call(2, 5, 0.5)]


def requests():
    return [call(1, 1, 1.0), call(8, 4, 2.0), call(3, 7, 0.25)]


EXPECT = {"layout": "glue", "graphs": 1, "merges": False, "says": "'seed'"}
