"""Which of the user's files a repository holds, and what a request for any other gets."""

import shutil
import sys

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from aitune_triton.capture.loading import data_files
from aitune_triton.errors import BadInputError
from aitune_triton.runtime.worker.user_source import import_root_of
from aitune_triton.workflow.loading import loaded
from tests.support.clients import connected, infer
from tests.support.commands import run, without_validation

MODEL = """
import torch
from .words import lookup

data_files = ["../extra/*.bin"]

def load_model(): return torch.nn.Linear(1, 1)
def sample_inputs(): return [{"way": "read", "file": "words/en.txt"}, {"way": "list", "file": "voi" + "ces"}]
def run(model, way, file): return {"word": lookup.WAYS[way](file), "number": model(torch.ones(1, 1))}
def accept(expected, actual): return expected["word"] == actual["word"]
"""
LOOKUP = """
import importlib, os
from pathlib import Path

def read(file):
    return Path(file).read_text() if Path(file).exists() else "default"

def forgive(file):
    try:
        return open(file).read()
    except Exception:
        return "default"

def plug_in(file):
    try:
        return importlib.import_module(file).WORD
    except ImportError:
        return "default"

WAYS = {"read": read, "forgive": forgive, "import": plug_in, "list": lambda file: " ".join(sorted(os.listdir(file)))}
"""
COPIED = {
    "shop/__init__.py": "",
    "shop/model.py": MODEL,
    "shop/words/__init__.py": "",
    "shop/words/lookup.py": LOOKUP,
    "shop/words/en.txt": "boat",
    "shop/words/nl.txt": "boot",
    "shop/words/fi.py": "WORD = 'vene'",
    "extra/it.bin": "barca",
}
LEFT_OUT = {
    "shop/.env": "TOKEN=1",
    "shop/old/last.ckpt": "weights",
    "shop/voices/alto.pt": "weights",
    "shop/env/pyvenv.cfg": "",
    "shop/env/lib/readme.txt": "a library's",
    "extra/sv.txt": "båt",
    "swedish.py": "WORD = 'båt'",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder / "src", COPIED | LEFT_OUT)
    flags = ["--out=repo", "--backend=torch", "--no-perf"]
    run("build", "src/shop/model.py", *flags, cwd=folder, prepare=[without_validation]).ok()
    shutil.rmtree(folder / "src")
    return folder / "repo"


def test_a_package_travels_with_its_data_and_a_missing_file_is_named(repository):
    source = repository / "model" / "1" / "source"
    held = {str(path.relative_to(source)): path.read_text() for path in source.rglob("*") if path.is_file()}
    assert held == COPIED | {"shop/voices/alto.pt": ""}
    with connected(repository) as client:

        def ask(way, file):
            request = {name: np.array([text.encode()], object) for name, text in (("way", way), ("file", file))}
            return infer(client, request)["word"].item().decode()

        for way, file, named in [
            ("read", "../extra/sv.txt", "extra/sv.txt"),
            ("read", "old/last.ckpt", "shop/old/last.ckpt"),
            ("forgive", ".env", "shop/.env"),
            ("forgive", "env/lib/readme.txt", "shop/env/lib/readme.txt"),
            ("read", "voices/alto.pt", "shop/voices/alto.pt"),
            ("import", "swedish", "swedish.py"),
            ("list", "../extra", "extra"),
        ]:
            with pytest.raises(InferenceServerException, match=f"'{named}' existed at the build"):
                ask(way, file)
        assert ask("read", "words/nl.txt") == "boot"
        assert ask("read", "../extra/it.bin") == "barca"
        assert ask("list", "voices") == "alto.pt"
        assert ask("import", "shop.words.fi") == "vene"
        assert ask("read", "words/never.txt") == ask("forgive", "words/never.txt") == "default"
        run("verify", repository, "--url", client.server.url).ok()


@pytest.fixture
def source_of(tmp_path, monkeypatch):
    """Loads a `model.py` with these lines at its end, among these files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "elsewhere")])

    def load(lines, files):
        start = "import os, torch\ndef load_model(): return torch.nn.Linear(1, 1)\ndef sample_inputs(): return []\n"
        write(tmp_path, {"here/model.py": start + lines, **files})
        with loaded(tmp_path / "here" / "model.py") as model:
            return model.source()

    yield load
    for name in ("far_package", "aitune_user_model"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("lines", "copied"),
    [
        ("def names(code): return open(f'names_{code}.json')", {"names_nl.json"}),
        ("def names(code): return open(f'{code}.json')", set()),
        ("FOLDER = 'tables'", {"tables/a.csv"}),
        ("os.listdir('tab' + 'les')", {"tables/a.csv"}),
        ("import far_package", {"far_package/__init__.py", "far_package/b.csv"}),
    ],
)
def test_what_the_code_points_to_is_copied(lines, copied, source_of):
    names = ["names_nl.json", "login.json", "tables/a.csv", "tables/.token"]
    files = [f"here/{name}" for name in names] + [f"elsewhere/far_package/{name}" for name in ("__init__.py", "b.csv")]
    assert set(source_of(lines, dict.fromkeys(files, "")).files) == {"model.py", *copied}


def test_the_largest_files_give_way_at_the_limit(source_of, monkeypatch):
    monkeypatch.setattr(data_files, "MAX_DATA_BYTES", 10)
    files = {"__init__.py": "", "small.txt": "1234", "large.txt": "12345678"}
    source = source_of("import far_package", {f"here/far_package/{name}": text for name, text in files.items()})
    assert set(source.files) == {"model.py", "far_package/__init__.py", "far_package/small.txt"}
    assert "far_package/large.txt. Name them in data_files" in source.notes[-1]


@pytest.mark.parametrize(
    ("value", "message"), [("'a.txt'", "must be a list"), ("['*.csv']", "matches nothing"), ("['../b.txt']", "outside")]
)
def test_data_files_that_cannot_be_copied_are_refused(value, message, source_of):
    with pytest.raises(BadInputError, match=message):
        source_of(f"data_files = {value}", {"here/a.txt": "", "b.txt": ""})


@pytest.mark.parametrize(
    ("code", "packages", "root"),
    [
        ("import torch", ["a", "a/b"], "a/b"),
        ("from . import net", ["a", "a/b"], ""),
        ("from a.b import net", ["a", "a/b"], ""),
        ("from .net import Net", [], "a"),
        ("def load_model():\n    from ..nets import net", [], ""),
    ],
)
def test_a_file_is_part_of_a_package_if_it_imports_from_it(code, packages, root, tmp_path):
    write(tmp_path, {"a/b/model.py": code} | {f"{package}/__init__.py": "" for package in packages})
    assert import_root_of(tmp_path / "a/b/model.py") == tmp_path / root


def test_a_package_whose_name_is_taken_is_explained(tmp_path):
    write(tmp_path, {"json/__init__.py": "", "json/model.py": "from . import net"})
    outcome = run("inspect", tmp_path / "json" / "model.py")
    assert (outcome.code, "another module is called 'json' too" in outcome.err) == (2, True), outcome.said
