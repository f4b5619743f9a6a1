"""Pixels to features."""

import os

import torch
import transformers
from tiny import tiny_model


def load_model():
    return tiny_model(transformers.AutoModel, os.environ["ARCHITECTURE"])


def run(model, x):
    return model(x).last_hidden_state


def sample_inputs():
    return [torch.randn(rows, 3, 32, 32) for rows in (1, 2)]
