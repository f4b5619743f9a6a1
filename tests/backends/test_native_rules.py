import pytest

from aitune_triton.backends.table import BACKENDS
from aitune_triton.runtime.specs import Port
from tests.support.commands import build, run, without_validation

X, Y = Port("x", "float32", (-1, 4)), Port("y", "float32", (-1, -1))


def tensor(name, *dims, **more):
    return [{"name": name, "data_type": "TYPE_FP32", "dims": dims, **more}]


def problems(inputs=(X,), outputs=(Y,), **changes):
    config = {"backend": "onnxruntime", "max_batch_size": 8, "input": tensor("x", 4), "output": tensor("y", -1)}
    (backend,) = (backend for backend in BACKENDS if backend.name == (config | changes)["backend"])
    return "; ".join(backend.rules.load_problems(config | changes, inputs, outputs, profiles=1))


def test_a_config_that_fits_the_graph_loads():
    assert problems() == problems(backend="tensorrt") == ""


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input": []}, "must list input 'x'"),
        ({"input": tensor("x", -1)}, "[-1, 4] in the graph"),
        ({"input": tensor("x", 4, optional=True)}, "cannot be optional"),
        ({"input": tensor("x", 4, data_type="TYPE_FP16")}, "TYPE_FP16 in the config"),
        ({"output": tensor("y", 3)}, "output 'y' has shape"),
        ({"output": tensor("z", -1)}, "no output 'z'"),
        ({"inputs": [Port("x", "float32", (1, 4))]}, "dynamic axis 0"),
        ({"parameters": {"intra_op_thread_count": {"string_value": "many"}}}, "whole number"),
        ({"backend": "tensorrt", "outputs": [Y, Port("z", "float32", (-1,))]}, "must list output 'z'"),
        ({"backend": "tensorrt", "outputs": [Port("y", "float32", ())]}, "rank 0"),
        ({"backend": "tensorrt", "instance_group": [{"profile": ["1"]}]}, "no profile '1'"),
    ],
)
def test_what_the_native_backends_refuse(changes, words):
    assert words in problems(**changes)


def test_the_server_refuses_such_a_config_and_its_reason_is_shown(copy_of_doubler):
    (config,) = copy_of_doubler.glob("model__*/config.pbtxt")
    config.write_text(config.read_text().replace("TYPE_FP32", "TYPE_FP64", 1))
    outcome = run("perf", copy_of_doubler)
    assert outcome.code == 1
    assert "Triton did not start" in outcome.said
    assert "TYPE_FP64" in outcome.said


POOLING = """
def load_model(): return nn.Sequential(nn.Conv1d(1, 1, 1), nn.AvgPool1d(2, ceil_mode=True))
def sample_inputs(): return [torch.rand(2, 1, 4)]
"""


@pytest.mark.parametrize(("release", "is_in_the_glue"), [("25.02", True), ("25.03", False)])
def test_pooling_that_an_old_release_gets_wrong_runs_in_the_glue(release, is_in_the_glue, tmp_path):
    build(tmp_path, POOLING, f"--triton-release={release}", prepare=[without_validation]).ok()
    configs = [path.read_text() for path in (tmp_path / "repo").glob("*/config.pbtxt")]
    assert any('backend: "onnxruntime"' in config for config in configs) != is_in_the_glue
