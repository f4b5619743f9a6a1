"""Keyword-only and catch-all parameters, an unused input, an input returned as it is, and one tensor returned twice."""

import torch
from torch import nn


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(5, 7)

    def forward(self, left, *rest, ignored, gain=2.0, **extra):
        mixed = self.project(left * gain - rest[0] + extra["shift"])
        return mixed, left, mixed, mixed.argmin(1)


def load_model():
    return Mixer()


def run(model, shift, ignored, right, left):
    mixed, same, again, least = model(left, right, shift=shift, ignored=ignored)
    return {"mixed": mixed, "same": same, "again": again, "least": least}


def call(rows):
    return {name: torch.randn(rows, 5) for name in ("left", "ignored", "shift", "right")}


def sample_inputs():
    return [call(3)]


def requests():
    return [call(1), call(6)]


EXPECT = {"layout": "ensemble", "graphs": 1, "merges": True}
