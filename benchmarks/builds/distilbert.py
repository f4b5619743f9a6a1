"""A DistilBERT classifier. With a `seed`, every weight moves a little, as in further training."""

import torch
from transformers import pipeline


def load_model(seed: int = 0, labels: str = "NEGATIVE,POSITIVE"):
    classifier = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    classifier.model.config.id2label = dict(enumerate(labels.split(",")))
    if seed:
        noise = torch.Generator().manual_seed(seed)
        for weight in classifier.model.parameters():
            weight.data = weight.data + 1e-3 * torch.randn(weight.shape, generator=noise)
    return classifier


def sample_inputs():
    return [
        {"inputs": ["Wonderful."]},
        {"inputs": ["A dull film.", "The first hour is slow, but the ending makes up for every minute of it."]},
    ]
