"""What `load_model()` does outside the object that it returns."""

import os
import sys
import textwrap

import pytest
import torch

from aitune_triton.runtime.worker.user_source import load_arguments
from aitune_triton.workflow.loading import loaded

SOURCE = """
import logging, os, torch
import tables_beside

CACHE = {{}}
class Settings: names = []
def helper(limit=1): return limit
def fill(table): table["a"] = 1

def load_model():
    model = torch.nn.Linear(2, 2)
{body}
    return model

def sample_inputs(): return []
"""


@pytest.fixture
def source_after(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch, "own_setting", 0, raising=False)
    monkeypatch.setenv("MODEL_TOKEN", "very secret")
    (tmp_path / "tables_beside.py").write_text("WORDS = {}\nLIMIT = 1")
    (tmp_path / "late_beside.py").write_text("LIMIT = 1\ndef prepare():\n    global LIMIT\n    LIMIT = 2")

    def load(body):
        (tmp_path / "model.py").write_text(SOURCE.format(body=textwrap.indent(body, "    ")))
        with loaded(tmp_path / "model.py") as model:
            return model.source()

    yield load
    for name in ("tables_beside", "late_beside", "aitune_user_model"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("Settings.mode = 'fast'", "Settings.mode"),
        ("names = Settings.names\nnames.append(model)", "Settings.names"),
        ("helper.limit = 3", "helper.limit"),
        ("helper.__defaults__ = (5,)", "helper.__defaults__"),
        ("fill(CACHE)", "CACHE"),
        ("fill(tables_beside.WORDS)", "WORDS"),
        ("import late_beside\nlate_beside.prepare()", "late_beside.prepare()"),
        ("os.environ['MODEL_TOKEN'] = 'other'", "MODEL_TOKEN"),
        ("library = torch.nn\ntorch.own_setting = 1", "torch.own_setting"),
        ("dtype = torch.get_default_dtype()\ntorch.set_default_dtype(dtype)", "torch.set_default_dtype()"),
    ],
)
def test_an_effect_outside_the_model_is_noticed(body, words, source_after):
    assert words in source_after(body).set_up


def test_ordinary_loading_has_none(source_after):
    body = "torch.manual_seed(0)\nprint('loading')\nlogging.info('x')\ntorch.nn.init.zeros_(model.bias)\nmodel.eval()"
    source = source_after(f"global tokenizer\ntokenizer = str.split\n{body}\nsetattr(model, 'tag', 1)\nmodel.size = 2")
    assert source.set_up is None
    assert "tokenizer" in source.globals["aitune_user_model"]


def test_environment_variables_are_known_by_name_only(source_after):
    source = source_after("model.token = os.getenv('MODEL_TOKEN')")
    assert source.variables_read == ("MODEL_TOKEN",)
    assert os.environ["MODEL_TOKEN"] not in repr(source)


def test_arguments_take_the_type_of_their_parameter():
    def load_model(tag, layers=2, scale: float | None = None, half=True, **more): ...

    texts = {"tag": "007", "layers": "3", "scale": "1", "half": "False", "other": "1"}
    assert repr(list(load_arguments(load_model, texts).values())) == "['007', 3, 1.0, False, '1']"
    with pytest.raises(ValueError, match="half cannot be 'maybe'"):
        load_arguments(load_model, texts | {"half": "maybe"})
