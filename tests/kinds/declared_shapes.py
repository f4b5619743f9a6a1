"""Declared bounds far beyond the one sample, with a name used twice."""

import torch
from torch import nn

from aitune_triton import BatchDim, DynamicDim

LENGTH = DynamicDim("length", min=1, max=64)
dynamic_shapes = {"values": (BatchDim(max=20), LENGTH, None), "weights": (BatchDim(max=20), LENGTH)}


def load_model():
    return nn.Linear(2, 3)


def run(model, values, weights):
    return (model(values) * weights[..., None]).sum(1)


def call(rows, length):
    return {"values": torch.randn(rows, length, 2), "weights": torch.rand(rows, length)}


def sample_inputs():
    return [call(2, 5)]


def requests():
    return [call(1, 1), call(20, 64), call(7, 33)]


EXPECT = {"layout": "ensemble", "graphs": 1, "merges": True}
