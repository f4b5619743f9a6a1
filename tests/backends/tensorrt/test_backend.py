import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from aitune_triton.backends import tensorrt
from aitune_triton.backends.table import BACKENDS
from aitune_triton.backends.target import choose_target
from aitune_triton.emit.bundling import bundle_runner
from aitune_triton.errors import MissingError
from aitune_triton.host.files import PACKAGE_FOLDER
from aitune_triton.records.options import TuneOptions
from aitune_triton.records.releases import find_release
from aitune_triton.records.tuning import GraphFile
from aitune_triton.runtime.specs import Needs


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(tensorrt, "_installed_version", lambda: "10.13.3.9.post1")
    monkeypatch.delenv("TRT_VERSION", raising=False)
    return tensorrt.TensorRT()


def test_another_version_than_the_images_is_noticed_before_tuning(backend, monkeypatch):
    assert list(backend.early_advice("cuda:0", find_release("25.10"))) == []
    assert "inside the image" in next(backend.early_advice("cuda:0", find_release("26.08")))
    monkeypatch.setenv("TRT_VERSION", "10.13.3.9+cuda13.0")
    assert backend.why_unavailable("cuda:0") is None
    monkeypatch.setenv("TRT_VERSION", "10.14.1.48")
    assert "install tensorrt==10.14.1.48" in backend.why_unavailable("cuda:0")


def test_a_plan_is_held_to_the_gpu_that_will_run_it(backend, monkeypatch):
    gpus = {"cuda:0": "T4 (compute capability 7.5)", "cuda:1": "H100 (compute capability 9.0)"}
    monkeypatch.setattr(tensorrt, "gpu_name", gpus.get)
    built_with = {"tensorrt": "10.13.3.9", "gpu": gpus["cuda:1"]}
    assert list(backend.host_problems("part", built_with, "cuda:1", is_native=False)) == []
    assert "this machine has T4" in next(backend.host_problems("part", built_with, "cuda:0", is_native=False))


def test_a_plan_runs_in_the_glue_unless_triton_models_were_asked_for(backend):
    target = replace(choose_target(TuneOptions(device="cpu"), BACKENDS), backends=(backend,))
    plan = GraphFile("", "tensorrt", "tensorrt fp16", Path(), (), (), Path(), needs=Needs(gpu="9.0"))
    assert target.may_run_in_glue(plan, TuneOptions())
    assert not target.may_run_in_glue(plan, TuneOptions(("tensorrt",)))
    assert not target.prefers_a_glue(plan)


def test_the_runner_needs_only_what_a_repository_holds(backend, tmp_path):
    shutil.copytree(PACKAGE_FOLDER / "runtime", tmp_path / "aitune_triton" / "runtime")
    shutil.copy(PACKAGE_FOLDER / "__init__.py", tmp_path / "aitune_triton")
    bundle_runner(tmp_path, backend.runner)
    script = f"import inspect, pkgutil; print(inspect.getfile(pkgutil.resolve_name({backend.runner!r})))"
    assert str(tmp_path) in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)


def test_tf32_is_a_precision_of_tensorrt_alone():
    offered = {b.name: bool(b.conversions("tf32", "cuda:0", find_release("26.08"))) for b in BACKENDS}
    assert offered == {"tensorrt": True, "onnxruntime": False, "openvino": False, "inductor": False}
    with pytest.raises(MissingError, match="tf32 needs TensorRT"):
        choose_target(TuneOptions(precisions=("tf32",), device="cpu"), BACKENDS)
