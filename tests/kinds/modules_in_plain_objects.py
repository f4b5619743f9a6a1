"""Modules behind slots, tuples, an alias and a cycle, beside a property that raises; NumPy and views between them."""

import numpy as np
import torch
from torch import nn


class Stage:
    __slots__ = ("net", "owner")

    def __init__(self, owner):
        self.net, self.owner = nn.Sequential(nn.Linear(4, 4), nn.Softsign()), owner


class Line:
    def __init__(self):
        self.stages = (Stage(self), Stage(self))
        self.spare = {"idle": nn.Linear(4, 4), "alias": self.stages[1].net}

    @property
    def broken(self):
        raise RuntimeError("never read this")

    def __call__(self, x):
        repeated = torch.from_numpy(np.repeat(self.stages[0].net(x).numpy(), 3, axis=0))
        return self.spare["alias"](repeated[::3]) + self.spare["alias"](torch.ones(1, 4).expand(len(x), 4))


def load_model():
    return Line()


def sample_inputs():
    return [torch.randn(2, 4)]


def requests():
    return [{"x": torch.randn(rows, 4)} for rows in (1, 4, 7)]


EXPECT = {"layout": "glue", "graphs": 2}
