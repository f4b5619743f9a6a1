"""Binary rows in, JSON rows out, around one module."""

import torch
from torch import nn


def load_model():
    return nn.Sequential(nn.Embedding(256, 4), nn.Linear(4, 2))


def preprocess(model, blob):
    return {"input": torch.tensor([[len(row) % 256, row[0] if row else 0, row[-1] if row else 0] for row in blob])}


def postprocess(model, scores):
    return [{"best": int(row.argmax()), "scores": row.tolist(), "tag": "ü"} for row in scores.sum(1)]


def sample_inputs():
    return [[b"\xff\x00", b"abc"]]


def requests():
    return [{"blob": rows} for rows in ([b""], [b"\x00\x00\x00", b"\xfe" * 300], [b"z\x00"])]


EXPECT = {"layout": "ensemble", "graphs": 1, "merges": True}
