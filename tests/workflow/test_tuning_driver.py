"""What a build does for a GPU, and about faults of the machine, as far as a CPU can show it."""

import errno
import os
from dataclasses import replace

import pytest
import torch

from aitune_triton.api.live_object import as_user_model
from aitune_triton.backends.target import choose_target
from aitune_triton.emit.configs import write_config
from aitune_triton.emit.layout import Arranger
from aitune_triton.errors import AttemptFailedError, MissingError, UserCodeError, user_code
from aitune_triton.records.options import Layout, TuneOptions
from aitune_triton.records.settings import ServingSettings
from aitune_triton.records.tuning import Attempt, Status
from aitune_triton.tuning import module_tuner, proof
from aitune_triton.tuning.cache import BuildCache
from aitune_triton.tuning.half_baseline import half_baseline
from tests.support.modules import ONNX, tuned

pytestmark = pytest.mark.xdist_group("tuning driver")


@pytest.fixture(scope="module")
def watched_build(tmp_path_factory):
    """Its tuning, whether TF32 was allowed at each call, and the tuner of its one module with its graphs."""
    allowed, tuners, compare = [], [], module_tuner.ModuleTuner._compare

    def run(model, x):
        allowed.append(torch.backends.cudnn.allow_tf32)
        return model(x)

    def keep(tuner, candidates, graphs):
        tuners.append((tuner, graphs))
        return compare(tuner, candidates, graphs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module_tuner.ModuleTuner, "_compare", keep)
        folder = tmp_path_factory.mktemp("watched")
        tuning = tuned(torch.nn.Linear(4, 4), [torch.ones(2, 4)], folder, steps={"run": run}, layout="glue")
    return tuning, allowed, tuners[0]


def test_the_reference_has_no_tf32_and_the_setting_is_put_back(watched_build):
    assert set(watched_build[1]) == {False}
    assert torch.backends.cudnn.allow_tf32


def test_a_config_for_a_gpu_names_it_and_turns_tf32_off(watched_build, tmp_path):
    tuning, target = replace(watched_build[0], device="cuda:1"), choose_target(TuneOptions(device="cpu"), ONNX)
    model = Arranger("entry", "", tuning, ServingSettings(Layout.GLUE), target)._graph_model(*tuning.files)
    write_config(tmp_path, model, "entry", (), target)
    config = (tmp_path / "config.pbtxt").read_text()
    assert "gpus: [1]" in config
    assert 'parameters { key: "use_tf32" value: "0" }' in config


def test_pytorch_in_fp16_is_timed_for_comparison(watched_build):
    (tuner, graphs), dtypes = watched_build[2], set()
    with pytest.MonkeyPatch.context() as patch:
        linear = torch.nn.functional.linear
        patch.setattr(torch.nn.functional, "linear", lambda *given: dtypes.add((y := linear(*given)).dtype) or y)
        attempt = half_baseline("", graphs, tuner._replayer, [1], "cpu")
    assert (attempt.candidate, attempt.status) == ("torch fp16", Status.FOR_COMPARISON)
    assert attempt.speedup > 0
    assert dtypes == {torch.float32, torch.float16}


def test_a_write_that_fails_inside_a_library_ends_the_build(tmp_path, monkeypatch):
    def compile_on_a_full_disk(*_, **__):
        raise AttemptFailedError(f"Fail: [ONNXRuntimeError] : 1 : FAIL : model.onnx: {os.strerror(errno.ENOSPC)}")

    monkeypatch.setattr(proof, "run_in_child", compile_on_a_full_disk)
    with pytest.raises(MissingError, match=r"could not be written.*No space left"):
        tuned(torch.nn.Linear(4, 4), [torch.ones(2, 4)], tmp_path, layout="glue")


def test_a_failed_save_is_not_blamed_on_the_model():
    with pytest.raises(MissingError, match="could not be written"), user_code("on sample 1"):
        torch.save(torch.ones(100_000), "/dev/full")
    with pytest.raises(UserCodeError), user_code("on sample 1"):
        torch.load("/no/such/file")


@pytest.mark.parametrize(
    ("reason", "is_kept"),
    [
        ("its process was ended by SIGKILL (out of memory?)", False),
        ("OutOfMemoryError: CUDA out of memory.", False),
        ("it was stopped after 1800 s", False),
        ("the code depends on the values in a tensor", True),
    ],
)
def test_an_attempt_that_lacked_memory_or_time_is_made_again(reason, is_kept, watched_build, tmp_path):
    tuning = replace(watched_build[0], modules=(), attempts=(Attempt("", "onnxruntime fp32", Status.FAILED, reason),))
    with as_user_model(torch.nn.Identity(), [], {}) as model:
        cache = BuildCache(model, TuneOptions())
        cache._network_key = "the same network"
        for _ in range(2):
            cache.tuning(reason, tmp_path, lambda: tuning, lambda _: True)
    assert bool(cache.reused) == is_kept
