"""The module appends to a list inside an object, and counts in it; the caller reads both afterwards."""

from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass
class Memory:
    seen: int = 0
    layers: list = field(default_factory=list)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(20, 8), nn.Linear(8, 20)

    def forward(self, tokens, memory):
        hidden = self.table(tokens)
        memory.layers[:] = [torch.cat([*memory.layers, hidden], 1)]
        memory.seen += tokens.shape[1]
        return self.out(memory.layers[0].mean(1) * memory.seen)


def load_model():
    return Reader()


def run(model, tokens):
    memory = Memory()
    for _ in range(5):
        tokens = model(tokens, memory).argmax(1, keepdim=True)
    return {"last": tokens, "memory": memory.layers[0] + memory.seen}


def sample_inputs():
    return [torch.randint(20, (1, 2)), torch.randint(20, (2, 7))]


def requests():
    return [{"tokens": torch.randint(20, shape)} for shape in ((1, 3), (4, 6), (1, 1), (2, 30))]


EXPECT = {"layout": "glue", "graphs": 2}
