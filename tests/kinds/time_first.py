"""A recurrent layer whose batch is on axis 1."""

import torch
from torch import nn


def load_model():
    return nn.LSTM(3, 5)


def sample_inputs():
    return [torch.randn(4, 2, 3), torch.randn(9, 2, 3)]


def requests():
    return [{"input": torch.randn(length, rows, 3)} for length, rows in ((4, 1), (6, 2), (9, 7))]


EXPECT = {"graphs": 1, "merges": False}
