"""A hook that changes the result, a caller that reads weights, and entry through a method other than forward."""

import torch
from torch import nn


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.inner.register_forward_hook(lambda module, inputs, output: output + 10)
        self.inner.register_forward_pre_hook(lambda module, inputs: (inputs[0] * 3,))

    def encode(self, x):
        assert isinstance(self.inner, nn.Linear)
        return self.inner(x) @ self.inner.weight.T + self.inner.in_features


def load_model():
    return Coder()


def run(model, x):
    return torch.from_numpy(model.encode(x).numpy())


def sample_inputs():
    return [torch.randn(2, 4)]


def requests():
    return [{"x": torch.randn(rows, 4)} for rows in (1, 3)]


EXPECT = {"layout": "glue", "graphs": 1}
