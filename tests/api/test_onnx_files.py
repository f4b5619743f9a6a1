import numpy as np
import onnx
import pytest
import torch

from aitune_triton import OnnxModule
from tests.support.clients import connected, infer
from tests.support.commands import QUICK, run

TABLE = np.arange(2000, dtype="f").reshape(500, 4)


def save(path, signature, body):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> graph {signature} {{ {body} }}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path


@pytest.fixture
def lookup(tmp_path):
    signature = "(int64[n] ids, float[n, 4] shift) => (float[n, 4] found)"
    return save(tmp_path / "lookup.onnx", signature, "rows = Gather(table, ids)\nfound = Add(rows, shift)")


def test_a_module_runs_by_position_or_name_and_reopens(lookup):
    module, ids, shift = OnnxModule(lookup), torch.tensor([1]), torch.ones(1, 4)
    assert [port.name for port in (*module.inputs, *module.outputs)] == ["ids", "shift", "found"]
    assert module(ids, shift=shift)["found"].tolist() == [[5, 6, 7, 8]]
    module.release()
    assert module.to("cpu")(shift=shift, ids=ids)["found"].tolist() == [[5, 6, 7, 8]]
    with pytest.raises(TypeError, match=r"'ids'.*int64"):
        module(shift, shift)


def test_a_file_with_integer_inputs_builds_from_given_samples(lookup, tmp_path):
    command = ("build", lookup, "--out", tmp_path / "repo", *QUICK)
    refusal = run(*command)
    assert (refusal.code, "--inputs" in refusal.err) == (2, True)
    np.savez(tmp_path / "samples.npz", ids=np.array([3, 7]), shift=np.zeros((2, 4), "f"))
    run(*command, "--inputs", tmp_path / "samples.npz").ok()
    (tmp_path / "weights.bin").unlink()
    with connected(tmp_path / "repo") as client:
        answer = infer(client, {"ids": np.array([[499]]), "shift": np.ones((1, 4), "f")}, "lookup")
    assert answer["found"].tolist() == [(TABLE[499] + 1).tolist()]


def test_a_file_of_floats_builds_alone(tmp_path):
    path = save(tmp_path / "model.onnx", "(float[n, 500] x) => (float[n, 4] y)", "m = Abs(x)\ny = MatMul(m, table)")
    run("build", path, "--out", tmp_path / "repo", *QUICK).ok()
    with connected(tmp_path / "repo") as client:
        assert infer(client, {"x": np.eye(500, dtype="f")[:3]})["y"].tolist() == TABLE[:3].tolist()
