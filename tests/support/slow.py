"""A model whose requests take as long as they ask, and the means to keep many of them waiting."""

import json
import re
import urllib.request

import numpy as np

from tests.support.clients import infer

SOURCE = """
import os, sys, time

def load_model():
    return nn.Embedding.from_pretrained(2 * torch.arange(10.0)[:, None])

def preprocess(model, seconds, ballast):
    if (seconds == -1).any(): sys.exit(3)
    if (seconds == -2).any(): os._exit(4)
    time.sleep(float(seconds[(0 < seconds) & (seconds < 1) | (seconds == 99)].sum()) * ("IS_SERVED" in os.environ))
    return {"input": (ballast[:, 0].nan_to_num().clamp(-20, 20)).long()}

def sample_inputs():
    return [(torch.zeros(2, 1), torch.ones(2, width)) for width in (2, 3)]
"""
EXIT, DIE, HANG = -1, -2, 99


def request(seconds=0, token=1, width=2):
    return {"seconds": np.full((1, 1), seconds, "f"), "ballast": np.full((1, width), token, "f")}


def ask(client, seconds=0, token=1, width=2, **options):
    """The answer is twice the token."""
    return infer(client, request(seconds, token, width), **options)["output"].item()


def ask_over_http(connection, seconds=0):
    inputs = [
        {"name": name, "datatype": "FP32", "shape": array.shape, "data": array.tolist()}
        for name, array in request(seconds).items()
    ]
    connection.request("POST", "/v2/models/model/infer", json.dumps({"inputs": inputs}))
    reply = json.loads(connection.getresponse().read())
    return reply["outputs"][0]["data"][0] if "outputs" in reply else reply


def metric(url, name, *labels):
    """The sum of the series that have these labels."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        series = re.findall(rf"^{name}{{(.*)}} (\S+)$", reply.read().decode(), re.MULTILINE)
    return sum(float(value) for found, value in series if all(label in found for label in labels))
