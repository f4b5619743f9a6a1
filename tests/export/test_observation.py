"""Python that a trace would freeze or lose keeps its module in PyTorch."""

import contextlib
import datetime
import logging
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from aitune_triton.export.observation import Observation
from tests.support.modules import tuned

READINGS = {
    "the clock": [lambda: time.monotonic(), lambda: datetime.date.today(), lambda: datetime.datetime.now().hour],
    "the environment": [lambda: os.getenv("ABSENT"), lambda: "ABSENT" in os.environ],
    "a file": [lambda: Path(__file__).read_bytes(), lambda: Path("absent").exists()],
    "random numbers": [lambda: random.choice("ab"), lambda: np.random.rand()],
}


def outside_read(function):
    observation = Observation()
    with observation.watching_everything():
        function()
    return observation.outside_read


@pytest.mark.parametrize(("source", "read"), [(source, read) for source, all_ in READINGS.items() for read in all_])
def test_a_reading_of_the_outside_is_named(source, read):
    assert f"it reads {source}" in outside_read(read)


def test_logging_and_waiting_are_no_readings():
    assert outside_read(lambda: (logging.getLogger("any").warning("called"), time.sleep(0), torch.ones(2) + 1)) is None


class Net(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = torch.nn.Linear(4, 4), function

    def forward(self, x):
        return self.linear(self.function(x))


def expires(x):
    return x * (time.time() > 0)


def swallows_a_branch(x):
    with contextlib.suppress(Exception):
        if x.min().item() < -999:
            return x.abs()
    return x


def swallows_numpy(x):
    try:
        return x if x.numpy().min() > -999 else x.abs()
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    ("function", "words"),
    [(expires, "reads the clock"), (swallows_a_branch, "caught an error"), (swallows_numpy, "caught an error")],
)
def test_the_module_stays_and_its_children_are_tuned(function, words, tmp_path):
    tuning = tuned(Net(function), [torch.randn(2, 4)], tmp_path, layout="glue")
    assert words in tuning.left_in_pytorch[""]
    assert [module.path for module in tuning.modules] == ["linear"]
