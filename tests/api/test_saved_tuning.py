import importlib
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import aitune_triton
from aitune_triton import AituneError
from tests.support.commands import ROOT

SOURCE = """
import dataclasses
import torch

@dataclasses.dataclass
class Scores:
    values: torch.Tensor

class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.scale = torch.nn.Embedding(2000, 8), 2

    def forward(self, ids):
        return Scores(self.table(ids).tanh() * self.scale)
"""
ELSEWHERE = """
import logging, sys, torch, aitune_triton, saved_scorer

pipeline, ids = {"scorer": saved_scorer.Scorer()}, torch.tensor([[5, 6, 7]])
expected = pipeline["scorer"](ids).values
assert aitune_triton.load(pipeline, "tuned here") == {"scorer": "onnxruntime fp32"}
torch.nn.functional.embedding = None  # Only a graph can answer now.
torch.testing.assert_close(pipeline["scorer"](ids).values, expected)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a save, and the module of the user's code."""
    folder = tmp_path_factory.mktemp("saved")
    (folder / "saved_scorer.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        code = importlib.import_module("saved_scorer")
        pipeline = aitune_triton.wrap({"scorer": code.Scorer()}, ["scorer"])
        for length in (2, 9):
            pipeline["scorer"](torch.randint(2000, (2, length)))
        result = aitune_triton.tune(pipeline, backends="onnxruntime")
        (folder / "tuned here").mkdir()
        (folder / "tuned here" / "notes.txt").write_text("mine")
        for _ in range(2):
            result.save(folder / "tuned here")
        yield folder / "tuned here", code
    del sys.modules["saved_scorer"]


pytestmark = pytest.mark.xdist_group("saved tuning")


def test_another_process_runs_the_graphs_with_no_tuning(saved):
    folder, _ = saved
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=folder.parent, env=environment, check=True)
    assert (folder / "notes.txt").read_text() == "mine"


def test_another_weight_setting_or_code_is_refused(saved, monkeypatch):
    folder, code = saved
    one_weight, one_setting = code.Scorer(), code.Scorer()
    one_weight.table.weight.data[1234, 3] += 1
    one_setting.scale = 3
    for scorer in (one_weight, one_setting):
        with pytest.raises(AituneError, match="weights, devices or attributes of scorer"):
            aitune_triton.load({"scorer": scorer}, folder)
    with pytest.raises(AituneError, match="does not hold scorer"):
        aitune_triton.load({"other": nn.ReLU()}, folder)
    edited = {}
    exec(SOURCE.replace("* self.scale", "+ self.scale"), vars(code).copy(), edited)
    monkeypatch.setattr(code.Scorer.forward, "__code__", edited["Scorer"].forward.__code__)
    with pytest.raises(AituneError, match="code of scorer"):
        aitune_triton.load({"scorer": code.Scorer()}, folder)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("*/*/*.onnx", b"Tanh", b"Relu", "missing or damaged"),
        ("*.json", b'"device": "cpu"', b'"device": "cuda:7"', "they need cuda:7"),
        ("*.json", b'"needs": null', b'"needs": {"machine": "vax"}', "compiled for vax"),
        ("*.json", b'"torch": "', b'"torch": "0.', "tuned with torch 0."),
        ("*.json", b"{", b"", "is damaged"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(saved, tmp_path, file, old, new, message):
    folder, code = saved
    (path,) = shutil.copytree(folder, tmp_path / "copy").glob(file)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(AituneError, match=message):
        aitune_triton.load({"scorer": code.Scorer()}, tmp_path / "copy")
