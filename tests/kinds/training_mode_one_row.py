"""One sample of one row, from a model that was left in training mode."""

import torch
from torch import nn


def load_model():
    return nn.Sequential(nn.Conv1d(2, 6, 3), nn.BatchNorm1d(6), nn.Dropout(0.4), nn.Flatten(), nn.Linear(48, 3))


def sample_inputs():
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(1, 2, 10)))


def requests():
    return [{"input": torch.randn(rows, 2, 10)} for rows in (1, 3, 8)]


EXPECT = {"graphs": 1, "merges": True, "says": "put in eval mode"}
