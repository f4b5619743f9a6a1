"""ONNX files as others publish them: behind links in a cache, or with text and maps as scikit-learn's have."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch

from aitune_triton import OnnxModule
from tests.support.clients import connected, infer, texts
from tests.support.commands import QUICK, read_report, run, without_validation

TABLE = np.arange(2000, dtype="f").reshape(500, 4)
CLASSIFIER = """
<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 3]>
graph (string[n, 2] words) => (string[n] label, seq(map(string, float)) scores) {
    counts = ai.onnx.ml.LabelEncoder<keys_strings = ["few", "many"], values_floats = [1.0, 9.0]>(words)
    best = ArgMax<axis = 1, keepdims = 0>(counts)
    label = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 1], values_strings = ["left", "right"]>(best)
    scores = ai.onnx.ml.ZipMap<classlabels_strings = ["left", "right"]>(counts)
}
"""


@pytest.fixture
def linked(tmp_path):
    """A graph and its weights, each a link to a file that is named by a number."""
    text = '<ir_version: 10, opset_import: ["" : 18]> g (float[n, 500] x) => (float[n, 4] y) { y = MatMul(x, table) }'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    (snapshot := tmp_path / "cache" / "snapshot").mkdir(parents=True)
    onnx.save(model, snapshot / "linked.onnx", save_as_external_data=True, location="weights.bin")
    for number, path in enumerate(sorted(snapshot.iterdir())):
        path.symlink_to(path.rename(tmp_path / "cache" / str(number)))
    return snapshot / "linked.onnx"


def test_links_and_text_are_served(linked, tmp_path):
    onnx.save(onnx.parser.parse_model(CLASSIFIER), tmp_path / "text.onnx")
    np.savez(tmp_path / "samples.npz", words=np.array([["few", "many"], ["many", "few"]]))
    flags = {"cwd": tmp_path, "prepare": [without_validation]}
    run("build", linked, "--out=repo", *QUICK, **flags).ok()
    assert read_report(tmp_path)["left_in_pytorch"] == {}
    run("build", "text.onnx", "--inputs=samples.npz", "--out=repo", *QUICK, **flags).ok()
    shutil.rmtree(tmp_path / "cache")
    with connected(tmp_path / "repo") as client:
        assert infer(client, {"x": np.eye(500, dtype="f")[:2]}, "linked")["y"].tolist() == TABLE[:2].tolist()
        answer = infer(client, {"words.0": texts("many", "few"), "words.1": texts("few", "many")}, "text")
    assert answer["label"].ravel().tolist() == [b"left", b"right"]
    assert json.loads(answer["scores"].ravel()[0]) == {"left": 9, "right": 1}


def test_a_module_takes_rows_of_text_and_nothing_else(tmp_path):
    onnx.save(onnx.parser.parse_model(CLASSIFIER), tmp_path / "text.onnx")
    module = OnnxModule(tmp_path / "text.onnx")
    assert module([["few", "many"]]) == {"label": ["right"], "scores": [{"left": 1, "right": 9}]}
    with pytest.raises(TypeError, match="'words' must be text"):
        module(torch.ones(1, 2))


def test_missing_weights_are_named(linked):
    linked.with_name("weights.bin").resolve().unlink()
    with pytest.raises(ValueError, match=r"keeps its weights in 'weights\.bin'"):
        OnnxModule(linked)
