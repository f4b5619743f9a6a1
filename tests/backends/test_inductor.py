"""Each package takes a quarter of a minute to compile, so each test here holds one to several things."""

import importlib.util
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

from aitune_triton.backends.inductor import Inductor, compiler, cuda_toolkit
from aitune_triton.backends.inductor.runner import PackageRunner
from aitune_triton.backends.table import BACKENDS
from aitune_triton.backends.target import choose_target
from aitune_triton.errors import AttemptFailedError, BadInputError, MissingError
from aitune_triton.records.options import TuneOptions
from aitune_triton.records.tuning import GraphFile
from aitune_triton.runtime.graphs.hardware import cpu_flags, torch_version, why_unmet
from aitune_triton.runtime.graphs.lent_weights import LENT_WEIGHTS_FOLDER, lending
from aitune_triton.runtime.specs import Needs, Port
from aitune_triton.server.lifetime import running_server
from aitune_triton.tuning import module_tuner, reserves
from tests.support.clients import infer
from tests.support.commands import build, read_report, without_validation
from tests.support.modules import ONNX, tuned
from tests.support.program_backend import Programs

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")

# Each line of `forward` is one that compiled code gets wrong, or dies of, unless the export sees to it.
AWKWARD = """
class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.arange(20.0).reshape(10, 2))

    def forward(self, ids, divisor, x):
        return {"rows": nn.functional.embedding(ids, self.table), "share": ids // divisor, "tenths": x // 0.1}

def load_model(): return Awkward().eval()
def sample_inputs():
    return [(torch.randint(10, (2, n)), torch.randint(1, 4, (2, n)), torch.rand(2, 3)) for n in (3, 5)]
"""
FLAGS = ("--backend=inductor", "--device=cpu", "--min-share=0", "--no-perf")
REQUEST = {"ids": np.array([[9, 4]]), "divisor": np.array([[2, -1]]), "x": np.array([[1, 0.5, 0.25]], "f")}


def assert_right(client):
    answer = infer(client, REQUEST)
    np.testing.assert_array_equal(answer["rows"], [[[18, 19], [8, 9]]])
    np.testing.assert_array_equal(answer["share"], [[4, -4]])
    np.testing.assert_array_equal(answer["tenths"], [[9, 4, 2]])


def runs_of(client, name):
    return sum(model.execution_count for model in client.get_inference_statistics(name).model_stats)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("inductor"), AWKWARD, base=FLAGS, prepare=[without_validation]).ok()
    return folder


@pytest.mark.xdist_group("inductor")
def test_a_package_is_a_native_model_that_survives_bad_requests(built):
    (part,) = (model["name"] for model in read_report(built)["models"] if model["backend"] == "inductor")
    config = (built / "repo" / part / "config.pbtxt").read_text()
    assert 'backend: "pytorch"\nplatform: "torch_aoti"' in config
    assert all(f'name: "{name}"' in config for name in ("INPUT__0", "INPUT__2", "OUTPUT__0"))
    with running_server(built / "repo") as server, triton.InferenceServerClient(server.url) as client:
        for bad in ({"divisor": np.array([[0, 1]])}, {"ids": np.array([[10, 0]])}):
            with pytest.raises(triton.InferenceServerException):
                infer(client, REQUEST | bad)
        # Past the glue's guard, straight to the package.
        direct = {f"INPUT__{n}": array for n, array in enumerate((REQUEST | {"ids": np.array([[99, 0]])}).values())}
        *_, (_, checks_hold) = sorted(infer(client, direct, part).items())
        assert not checks_hold.any()
        before = runs_of(client, part)
        assert_right(client)
        assert_right(client)
        assert runs_of(client, part) > before


@pytest.mark.xdist_group("inductor")
def test_on_another_machine_the_package_is_passed_over(built, tmp_path, caplog):
    repository = shutil.copytree(built / "repo", tmp_path / "repo")
    for file in (repository / "model" / "1" / name for name in ("serving.json", "aitune-manifest.json")):
        file.write_text(file.read_text().replace('"cpu_flags": [', '"cpu_flags": ["avx1024",'))
    (part,) = json.loads((repository / "model" / "1" / "aitune-manifest.json").read_text())["needs"]
    (repository / part / "1" / "model.pt2").write_text("It would end the process.")
    with running_server(repository) as server, triton.InferenceServerClient(server.url) as client:
        assert_right(client)
    assert f"{part} is not loaded, as it was compiled for a CPU with avx1024" in caplog.text


class NotInOnnx(nn.Module):
    def forward(self, x):
        return x + torch.special.i0e(x)


def default_build(module, samples, folder, table=BACKENDS):
    return tuned(module, samples, folder, table, backends=(), layout="glue", max_batch_size=2)


class QuickReserve(Programs):
    is_reserve = True


@pytest.mark.parametrize(
    "reserve", [QuickReserve(), pytest.param(Inductor(), marks=pytest.mark.models)], ids=lambda backend: backend.name
)
def test_a_default_build_compiles_what_onnx_cannot_express(reserve, tmp_path, monkeypatch):
    monkeypatch.setattr(reserves, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(module_tuner, "rank", lambda costs: list(costs)[::-1])
    tuning = default_build(NotInOnnx(), [torch.randn(1, 4)], tmp_path, (*ONNX, reserve))
    assert [module.candidate for module in tuning.modules] == [f"{reserve.name} fp32"]
    assert tuning.left_in_pytorch == {}


def test_a_default_build_compiles_nothing_that_onnx_takes(tmp_path):
    tuning = default_build(nn.Linear(4, 4), [torch.randn(1, 4)], tmp_path)
    assert [attempt.candidate for attempt in tuning.attempts] == ["onnxruntime fp32"]


def test_a_default_build_does_not_compile_what_cannot_gain(tmp_path):
    tuning = default_build(NotInOnnx(), [torch.randn(1, 4)], tmp_path)
    (attempt,) = (attempt for attempt in tuning.attempts if attempt.candidate.startswith("inductor"))
    assert (attempt.status, tuning.modules) == ("not run", ())
    assert "too little to gain" in attempt.reason


def test_without_a_compiler_it_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    target = choose_target(TuneOptions(device="cpu"), BACKENDS)
    assert not target.reserves
    assert any("Inductor was not tried: it needs a C++ compiler" in note for note in target.notes)
    with pytest.raises(MissingError, match="no-such-compiler"):
        choose_target(TuneOptions(("inductor",), device="cpu"), BACKENDS)


PACKAGE = GraphFile("", "inductor", "inductor fp32", Path(), (), (), Path())


@pytest.mark.parametrize("release", ["26.02", "26.04"])
def test_before_triton_loaded_any_package_they_run_in_the_glue(release):
    options = TuneOptions(("inductor",), device="cpu", triton_release=release)
    assert choose_target(options, [Inductor()]).may_run_in_glue(PACKAGE, options)
    with pytest.raises(BadInputError, match="--layout"):
        choose_target(replace(options, layout="ensemble"), [Inductor()])


def convolution_on(device, dtype=torch.float32):
    graph = torch.fx.Graph()
    with FakeTensorMode():
        result = torch.empty(1, dtype=dtype, device=device)
    graph.call_function(torch.ops.aten.convolution.default).meta["val"] = result
    return graph


def test_a_package_that_the_native_backend_would_refuse_or_round_runs_in_the_glue():
    assert "TF32" in compiler._why_only_in_glue(convolution_on("cuda:0"), ())
    assert compiler._why_only_in_glue(convolution_on("cuda:0", torch.float16), ()) is None
    assert compiler._why_only_in_glue(convolution_on("cpu"), ()) is None
    reason = compiler._why_only_in_glue(convolution_on("cpu"), [Port("x", "bfloat16", (1,))])
    options = TuneOptions(("inductor",), device="cpu")
    target = choose_target(options, [Inductor()])
    assert target.may_run_in_glue(replace(PACKAGE, why_only_in_glue=reason), options)
    assert not target.may_run_in_glue(PACKAGE, options)


@pytest.mark.parametrize(("module_device", "device"), [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:0", "cuda:1")])
def test_a_module_is_compiled_only_for_the_device_that_it_is_on(module_device, device):
    compiler._require_device(convolution_on(module_device), module_device)
    with pytest.raises(AttemptFailedError, match=f"{module_device} and not {device}"):
        compiler._require_device(convolution_on(module_device), device)


def test_the_cuda_toolkit_is_looked_for_before_anything_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "CUDA toolkit" in Inductor().why_unavailable("cuda:0")
    (tmp_path / "include" / "crt").mkdir(parents=True)
    for header in ("cuda.h", "crt/host_defines.h"):
        (tmp_path / "include" / header).touch()
    assert Inductor().why_unavailable("cuda:0") is None


def test_the_linker_is_shown_the_file_that_the_loader_would_take():
    assert Path(cuda_toolkit._path_of_library("libm.so.6")).is_file()


@pytest.mark.parametrize(
    ("needs", "word"),
    [
        (Needs(machine="s390x"), "s390x"),
        (Needs(cpu_flags=(*cpu_flags(), "avx1024")), "with avx1024, which"),
        (Needs(torch="1.0.0"), torch_version()),
        (Needs(gpu="9.0"), "here there is none"),
    ],
    ids=["machine", "flags", "torch", "gpu"],
)
def test_each_need_is_checked(needs, word):
    assert word in why_unmet(needs, "cpu")


@pytest.mark.models
@pytest.mark.parametrize("flag", ["--triton-release=25.08", "--layout=ensemble"])
def test_a_package_in_the_glue_and_in_an_ensemble(flag, tmp_path):
    build(tmp_path, AWKWARD, flag, base=FLAGS).ok()
    (part,) = (model for model in read_report(tmp_path)["models"] if model["backend"] == "inductor")
    assert part["in_process"] == ("release" in flag)


TIED = """
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(100, 64), nn.Linear(64, 100)
        self.head.weight = self.table.weight
        self.register_buffer("shift", torch.randn(3, 100)[1], persistent=False)

    def forward(self, ids):
        return self.head(self.table(ids)) + self.shift + torch.tensor([float(n) for n in range(100)])

def load_model(): return Tied().eval()
def sample_inputs(): return [torch.randint(100, (2, n)) for n in (3, 5)]
"""


def without_a_race():
    from aitune_triton.workflow import building

    building.choose_target = lambda *given: replace(choose_target(*given), races_pytorch=False)


@pytest.mark.models
def test_in_the_glue_a_package_reads_the_modules_own_weights(tmp_path):
    build(tmp_path, TIED, "--backend=torch", base=FLAGS, prepare=[without_a_race]).ok()
    (package,) = (tmp_path / "repo").rglob("*.pt2")
    files = sorted(package.with_name(LENT_WEIGHTS_FOLDER).iterdir(), key=lambda file: file.stat().st_size)
    holder = nn.ParameterList([torch.load(files[-1])])
    with lending(holder):
        runner = PackageRunner(package)
    feed = {"input.ids": torch.tensor([[1, 2]])}
    before = runner(feed)["output.0"]
    holder[0].data.zero_()
    assert not torch.allclose(runner(feed)["output.0"], before)
    torch.testing.assert_close(PackageRunner(package)(feed)["output.0"], before)
    memory = StorageWeakRef(holder[0].untyped_storage())
    del runner, holder
    assert memory.expired()
