"""The loaded object holds a lock, and a table that the first call fills without changing any answer."""

import threading

import torch
from torch import nn


class Service:
    def __init__(self):
        self.net, self.lock, self.ramps = nn.Linear(4, 4), threading.Lock(), {}

    def __call__(self, x):
        with self.lock:
            return self.net(x) + self.ramps.setdefault(x.shape[1], torch.arange(x.shape[1]))


def load_model():
    return Service()


def sample_inputs():
    return [torch.randn(2, 4)]


def requests():
    return [{"x": torch.randn(rows, 4)} for rows in (1, 3)]


EXPECT = {"graphs": 1, "says": "calls load_model() when it starts"}
