"""A table of customers to the chance that each leaves, with pandas and scikit-learn before a small network."""

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

from aitune_triton import RefusedError

PLANS = ["basic", "family", "business"]


def customers(count, seed=0):
    """Stands in for your data."""
    draw = np.random.default_rng(seed)
    spend = draw.uniform(5, 90, count).round(2)
    return pd.DataFrame({"age": draw.integers(18, 80, count), "spend": spend, "plan": draw.choice(PLANS, count)})


def load_model():
    """Yours would read a fitted encoder and trained weights. These weights are random."""
    encoder = make_column_transformer((StandardScaler(), ["age", "spend"]), (OneHotEncoder(), ["plan"]))
    torch.manual_seed(0)
    return {"encoder": encoder.fit(customers(500)), "net": nn.Sequential(nn.Linear(5, 64), nn.ReLU(), nn.Linear(64, 1))}


def preprocess(model, customer):
    if not customer["plan"].isin(PLANS).all():
        raise RefusedError(f"input 'customer.plan' must be one of {PLANS}")
    return {"features": torch.tensor(model["encoder"].transform(customer), dtype=torch.float32)}


def run(model, features):
    return {"churn": model["net"](features).sigmoid()[:, 0]}


def sample_inputs():
    return [{"customer": customers(1, seed=1)}, {"customer": customers(4, seed=2)}]
