"""Timestamps and hashes, far larger than the samples' values."""

import torch
from torch import nn


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.hour = nn.Embedding(24, 2)

    def forward(self, stamps):
        hours = torch.div(stamps, 3600, rounding_mode="floor")
        halved = stamps.clone().div_(stamps % 3 - 4, rounding_mode="trunc")
        return self.hour(hours % 24), hours, halved, torch.div(stamps, -7, rounding_mode="trunc"), stamps.sum(1)


def load_model():
    return Clock()


def sample_inputs():
    return [torch.randint(100_000, (2, 5))]


def requests():
    return [{"stamps": torch.randint(-(2**bits), 2**bits, (3, 5))} for bits in (10, 31, 62)]


EXPECT = {"graphs": 1, "layout": "ensemble"}
