"""Takes and returns most kinds of value, and declares no api."""

import torch


def load_model():
    return torch.nn.Linear(2, 3)


def run(model, features, files: list[bytes], scale: float = 1.0):
    points = model(features["pair"][0]) / scale
    return {
        "points": points,
        "stats": {"pair": (points.sum(1), features["pair"][1] + 1)},
        "records": [{"size": len(file)} for file in files],
        "reversed": [file[::-1] for file in files],
    }


def sample_inputs():
    return [{"features": {"pair": (torch.randn(2, 2), torch.tensor([1, 2]))}, "files": [b"ab", b"\0"]}]
