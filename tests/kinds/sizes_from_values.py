"""How many items pass depends on their values, and may be none. One output has rank 0."""

import numpy as np
import torch
from torch import nn


def load_model():
    return [nn.Linear(3, 1), nn.Sequential(nn.Linear(3, 2), nn.ELU())]


def run(model, points):
    kept = points[torch.from_numpy(np.asarray(points[..., 0] > 0))]
    return {"refined": model[1](kept), "total": model[0](points).sum()}


def sample_inputs():
    return [torch.randn(2, 9, 3)]


def requests():
    return [{"points": points} for points in (torch.randn(1, 9, 3), -torch.rand(2, 9, 3), torch.rand(3, 9, 3))]


EXPECT = {"graphs": 2, "merges": False}
