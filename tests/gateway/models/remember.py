"""Keeps a hidden state from one request of a sequence to the next."""

import torch


def load_model():
    return {"cell": torch.nn.GRUCell(2, 2), "hidden": None}


def start_sequence(model):
    model["hidden"] = None


def run(model, x):
    model["hidden"] = model["cell"](x, model["hidden"])
    return model["hidden"]


def sample_inputs():
    return [[{"x": torch.ones(1, 2)}] * 3]
