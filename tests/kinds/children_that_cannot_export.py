"""One child calls plain Python, and one takes an argument that cannot be copied. Their sibling is still tuned."""

import math
import threading

import torch
from torch import nn


class InPython(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy().copy()).apply_(math.erf)


class Locked(nn.Module):
    def forward(self, x, lock):
        with lock:
            return x + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.python, self.locked, self.plain = InPython(), Locked(), nn.Linear(4, 4)

    def forward(self, x):
        return self.plain(self.locked(self.python(x), threading.Lock()))


def load_model():
    return Net()


def sample_inputs():
    return [torch.randn(2, 4)]


def requests():
    return [{"x": torch.randn(rows, 4)} for rows in (1, 3)]


EXPECT = {"layout": "glue", "graphs": 1, "says": "it reads its argument 'lock', a lock"}
