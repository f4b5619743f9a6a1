"""One module used twice, branches that join, and tensor operations between: a derived ensemble."""

import torch
from torch import nn


def load_model():
    return {"tower": nn.Sequential(nn.Linear(5, 6), nn.GELU()), "judge": nn.Linear(12, 1)}


def run(model, query, answer):
    first, second = model["tower"](query.tanh()).mean(1), model["tower"](answer).amax(1)
    return {"score": model["judge"](torch.cat([first * second, first - second], 1))[:, 0], "vector": first}


def call(rows, first, second):
    return {"query": torch.randn(rows, first, 5), "answer": torch.randn(rows, second, 5)}


def sample_inputs():
    return [call(2, 2, 9), call(1, 6, 3)]


def requests():
    """The last two are beyond the samples' sizes."""
    return [call(1, 2, 3), call(4, 6, 9), call(8, 4, 4), call(1, 1, 1), call(2, 50, 2)]


EXPECT = {"layout": "ensemble", "graphs": 3, "merges": True}
