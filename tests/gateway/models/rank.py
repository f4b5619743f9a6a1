"""Scores each document against a query."""

import torch

api = "rerank"


def load_model():
    return torch.nn.Linear(3, 1)


def run(model, query: str, documents: list[str]):
    return model(torch.tensor([[len(query), len(text), text.count(query)] for text in documents]).float())[:, 0]


def sample_inputs():
    return [{"query": "a", "documents": ["a b", "c"]}]
