"""One of timm's classifiers."""

import os

import timm
import torch


def load_model():
    return timm.create_model(os.environ["ARCHITECTURE"], num_classes=10).eval()


def sample_inputs():
    return [torch.randn(rows, 3, 160, 160) for rows in (1, 2)]
