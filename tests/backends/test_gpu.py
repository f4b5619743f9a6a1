"""Each test skips by itself for what the machine lacks."""

import onnxruntime
import pytest
import torch

import aitune_triton
from tests.support import networks
from tests.support.commands import build, read_report, run

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
NETWORKS = pytest.mark.parametrize("network", [networks.cnn, networks.transformer])


def on_gpu(network):
    module, calls = network()
    return module.cuda(), [tuple(tensor.cuda() for tensor in call) for call in calls]


def require(backend):
    if backend == "tensorrt":
        pytest.importorskip("tensorrt")
    elif "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")


@NETWORKS
def test_inspection_and_recording(network):
    module, calls = on_gpu(network)
    (root,) = aitune_triton.inspect(module, calls).get_modules()
    assert root.total_execution_time > 0
    aitune_triton.wrap(module, [root])(*calls[0])
    (sample,) = aitune_triton.RecordingModule.of(module).samples()
    torch.testing.assert_close(tuple(sample.values()), calls[0])


@NETWORKS
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_a_runner_answers_as_pytorch_does(network, backend):
    require(backend)
    module, calls = on_gpu(network)
    expected = [module(*call) for call in calls]
    result = aitune_triton.tune(aitune_triton.wrap(module, [""]), calls, backends=backend, precisions="fp32")
    assert result.tuned == {"": f"{backend} fp32"}
    torch.testing.assert_close([module(*call) for call in calls], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("layout", ["ensemble", "glue"])
def test_a_plan_is_served(layout, tmp_path):
    require("tensorrt")
    source = (
        "def load_model(): return nn.Linear(64, 64).cuda()\ndef sample_inputs(): return [torch.randn(2, 64).cuda()]"
    )
    build(tmp_path, source, "--backend=tensorrt", "--no-perf", "--layout", layout, base=()).ok()
    assert list((tmp_path / "repo").rglob("model.plan"))
    assert all(read_report(tmp_path)["validation"]["executions"].values())
    run("verify", tmp_path / "repo").ok()
