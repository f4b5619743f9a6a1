"""`load_model` fills a table on a class and changes a library's setting. No sample shows either."""

import decimal

import torch
from torch import nn


class Units:
    factors = None


def load_model():
    torch.manual_seed(0)
    Units.factors = {"kg": 1000}
    decimal.getcontext().rounding = decimal.ROUND_HALF_UP
    return nn.Linear(1, 3)


def preprocess(model, weight):
    pairs = [line.split() for line in weight]
    grams = [
        decimal.Decimal(number).quantize(1) * (1 if unit == "g" else Units.factors[unit]) for number, unit in pairs
    ]
    return {"input": torch.tensor([[float(amount)] for amount in grams])}


def sample_inputs():
    return [{"weight": ["3 g"]}, {"weight": ["12 g", "7.2 g"]}]


def requests():
    return [{"weight": ["2 kg"]}, {"weight": ["2.5 g", "4 g"]}]


EXPECT = {"graphs": 1, "says": "calls load_model() when it starts"}
