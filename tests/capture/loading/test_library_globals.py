"""What constructing a model leaves in the globals of a library."""

import subprocess
import sys

import pytest

from aitune_triton.workflow.loading import loaded
from tests.support.commands import build, without_validation

LIBRARY = """
import torch, weakref

BY_CLASS, BY_ADDRESS, BY_OBJECT, UNREAD, SCALE = {{}}, {{}}, weakref.WeakKeyDictionary(), [], 1

class Layer(torch.nn.Module):
    shift = 0

    def __init__(self):
        super().__init__()
        global SCALE
        {effect}

    def forward(self, x):
        return x * factor(self) + self.shift

def factor(layer):
    return SCALE * BY_CLASS.get(str(type(layer)), 1) * BY_ADDRESS.get(id(layer), 1) * BY_OBJECT.get(layer, 1)
"""
MODEL = """
import torch

def load_model():
    from some_library import Layer
    return Layer()

def sample_inputs(): return [torch.ones(1, 2)]
"""


def install(folder, effect):
    (library := folder / "site-packages").mkdir()
    (library / "some_library.py").write_text(LIBRARY.format(effect=effect))
    return str(library)


@pytest.mark.parametrize(
    ("effect", "noticed"),
    [
        ("SCALE = 2", "sets some_library.SCALE"),
        ("Layer.shift = 2", "sets some_library.Layer.shift"),
        ("BY_ADDRESS[id(self)] = 2", "changes some_library.BY_ADDRESS"),
        ("BY_OBJECT[self] = 2", "changes some_library.BY_OBJECT.data"),
        ("UNREAD.append(2)", None),
        ("BY_CLASS[str(type(self))] = 2", None),
    ],
)
def test_the_server_loads_the_model_itself_if_a_saved_one_would_lack_something(effect, noticed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [install(tmp_path, effect), *sys.path])
    (tmp_path / "model.py").write_text(MODEL)
    try:
        with loaded(tmp_path / "model.py") as model:
            assert model.source().set_up == noticed
    finally:
        del sys.modules["some_library"], sys.modules["aitune_user_model"]


ANSWER = """
import pathlib, torch
from aitune_triton.runtime.specs import SERVING_FILE, Serving
from aitune_triton.runtime.values.storage import read_json
from aitune_triton.runtime.worker.bundle import load_pipeline

serving = read_json(pathlib.Path(SERVING_FILE), Serving)
print(serving.model_is_saved, load_pipeline(pathlib.Path.cwd(), serving)({"x": torch.ones(1)}).item())
"""


def test_a_registration_is_saved_with_the_model(tmp_path):
    path = f"import sys; sys.path.append({install(tmp_path, 'BY_CLASS[str(type(self))] = 7')!r})\n"
    build(tmp_path, path + MODEL, "--backend=torch", "--no-perf", base=(), prepare=[without_validation]).ok()
    said = subprocess.check_output([sys.executable, "-c", ANSWER], cwd=tmp_path / "repo/model/1", text=True)
    assert said.split() == ["True", "7.0"]
