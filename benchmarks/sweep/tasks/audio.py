"""A waveform of any length to features."""

import os

import torch
import transformers
from tiny import tiny_model


def load_model():
    return tiny_model(transformers.AutoModel, os.environ["ARCHITECTURE"])


def run(model, x):
    return model(x).last_hidden_state


def sample_inputs():
    return [torch.randn(1, 2400), torch.randn(2, 6000)]
