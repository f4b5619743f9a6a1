"""PyTorch's own encoder, which has a fast path of its own, with a padding mask."""

import torch
from torch import nn


def load_model():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1, enable_nested_tensor=False)


def call(rows, length):
    padding = torch.arange(length) > torch.randint(length, (rows, 1))
    return {"src": torch.randn(rows, length, 8), "src_key_padding_mask": padding}


def sample_inputs():
    return [call(2, 3), call(3, 11)]


def requests():
    return [call(1, 4), call(5, 9)]


EXPECT = {"graphs": 1}
