"""Texts to vectors, in an ensemble that takes four rows."""

import torch

api = "embeddings"


def load_model():
    return torch.nn.Linear(8, 6)


def preprocess(model, text: list[str]):
    return {"input": torch.tensor([list(row.encode()[:8].ljust(8)) for row in text]) / 100}


def sample_inputs():
    return [{"text": ["one", "two"]}]
