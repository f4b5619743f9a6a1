"""The product's builder, given TensorRT-RTX, which compiles without a GPU. These engines are never run."""

from dataclasses import replace

import onnx
import pytest
import torch
from torch import nn

from aitune_triton.backends.base import Job
from aitune_triton.backends.tensorrt import TensorRT
from aitune_triton.backends.tensorrt.compiler import compile_job
from aitune_triton.errors import AttemptFailedError
from aitune_triton.records.releases import find_release
from aitune_triton.runtime.graphs.lent_weights import LENT_WEIGHTS_FOLDER, weight_digest
from tests.support import networks
from tests.support import tensorrt_bindings as bindings

trt = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is published for x86-64 only")
pytestmark = [pytest.mark.tensorrt, pytest.mark.xdist_group("tensorrt")]


@pytest.fixture(scope="module", params=[(networks.cnn, 1), (networks.transformer, 2)], ids=["cnn", "transformer"])
def exported(request, tmp_path_factory):
    network, profiles = request.param
    with pytest.MonkeyPatch.context() as patch:
        return networks.backend_job(*network(), tmp_path_factory.mktemp("job"), patch), profiles


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16", "int8"])
def test_our_exports_compile(exported, precision, tmp_path):
    job, expected_profiles = exported
    if precision == "bf16":
        pytest.importorskip("modelopt.onnx.autocast", reason="the modelopt extra is not installed")
    conversion = next(iter(TensorRT().conversions(precision, "cuda:0", find_release("26.08"))), None)
    watched, job = bindings.Watched(trt), replace(job, folder=tmp_path, conversion=conversion)
    plan, profiles = compile_job(watched, job, tmp_path / "timings")
    assert (("IBuilderConfig", "clear_flag") in watched.used) == (precision != "tf32")
    assert ("module", "init_libnvinfer_plugins") in watched.used
    assert plan.name == "model.plan"
    assert plan.stat().st_size > 1000
    assert profiles == expected_profiles
    assert (tmp_path / "timings").exists()


def test_a_plan_that_takes_its_weights_as_inputs_holds_none(tmp_path, monkeypatch):
    module = nn.Sequential(nn.Embedding(2000, 256), nn.Linear(256, 2000), nn.ReLU(), nn.Linear(2000, 256)).eval()
    job = networks.backend_job(module, [(torch.randint(2000, (2, n)),) for n in (3, 9)], tmp_path, monkeypatch)
    monkeypatch.setattr(Job, "takes_weights_as_inputs", True)
    plan, _ = compile_job(bindings.Watched(trt), replace(job, folder=tmp_path / "compiled"), tmp_path / "timings")
    matrices = [weight for weight in module.parameters() if weight.ndim == 2]
    assert plan.stat().st_size < matrices[0].nbytes / 2
    assert {file.name for file in plan.with_name(LENT_WEIGHTS_FOLDER).iterdir()} == set(map(weight_digest, matrices))


def test_a_parser_error_names_the_operator(exported, tmp_path):
    model = onnx.load(exported[0].source)
    model.graph.node[-1].op_type = "NoSuchOperator"
    onnx.save(model, tmp_path / "broken.onnx")
    with pytest.raises(AttemptFailedError, match=r"cannot parse.*NoSuchOperator"):
        compile_job(trt, replace(exported[0], source=tmp_path / "broken.onnx", folder=tmp_path), tmp_path / "timings")
