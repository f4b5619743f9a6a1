import functools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from torch import nn

from aitune_triton.backends.openvino import OpenVino
from aitune_triton.backends.table import BACKENDS
from aitune_triton.backends.target import choose_target
from aitune_triton.errors import BadInputError
from aitune_triton.records.options import TuneOptions
from tests.support.clients import counted, infer, wait_until
from tests.support.commands import build, read_report, serving, without_validation
from tests.support.modules import tuned

ATTENTION = """
class Attention(nn.Module):
    def forward(self, x, seen):
        mixed = nn.functional.scaled_dot_product_attention(x * 0, x, x, attn_mask=seen[:, None] > 0)
        return {"mixed": mixed, "again": mixed.expand_as(x), "most": seen.amax(1, keepdim=True)}

def load_model(): return Attention().eval()
def sample_inputs(): return [(torch.randn(2, n, 2), torch.randint(3, (2, n))) for n in (3, 5)]
"""
FLAGS = ("--backend=openvino", "--device=cpu", "--min-share=0", "--no-perf")


def test_its_graph_answers_in_the_glue_and_declines_integers_that_it_would_round(tmp_path):
    build(tmp_path, ATTENTION, base=FLAGS, prepare=[without_validation]).ok()
    assert [model["candidate"] for model in read_report(tmp_path)["models"] if model["candidate"]] == ["openvino fp32"]
    x = np.array([[[1, 2], [3, 4], [50, 60]]], "f")
    with serving(tmp_path / "repo") as served, triton.InferenceServerClient(served.url) as client:
        for seen, mean in (([1, 2, 0], [2, 3]), ([0, 0, 0], [0, 0]), ([0, 0, 2**40 + 1], [50, 60])):
            answer = infer(client, {"x": x, "seen": np.array([seen])})
            np.testing.assert_allclose([answer["mixed"], answer["again"]], np.broadcast_to(mean, (2, 1, 3, 2)))
            assert answer["most"].item() == max(seen)
        calls = functools.partial(counted, served.metrics_url)
        wait_until(lambda: calls('aitune_module_calls_total.*route="pytorch"') == 1, seconds=30)
        assert calls('aitune_module_calls_total.*route="graph"') >= 2


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "sample", "reason"),
    [
        (lambda x: x * x, torch.tensor([[2, 3]]), "a request's integers"),
        (lambda x: (x * 2).long(), torch.rand(1, 2), "floats into integers"),
        (lambda x: x * 2, torch.rand(1, 2).double(), "computes in double"),
        (lambda x: x.floor(), torch.rand(1, 2), "not known to compute Floor"),
        (lambda x: x.masked_fill(x > 5, math.inf).softmax(-1)[:, :1], torch.rand(1, 2), "reach Softmax"),
        (lambda x: (x / x.flip(1) > 1) * x, torch.rand(1, 2), "reach Greater"),
        (lambda x: nn.functional.avg_pool1d(x, 6, 3, 2, ceil_mode=True), torch.rand(1, 2, 9), "ceil_mode"),
        (nn.LayerNorm(5000), torch.rand(1, 5000), "sums drift"),
    ],
)
def test_it_is_not_given_what_it_would_compute_differently(function, sample, reason, tmp_path):
    tuning = tuned(Function(function), [sample], tmp_path, (OpenVino(),), layout="glue")
    assert tuning.modules == ()
    assert any(reason in attempt.reason for attempt in tuning.attempts)


def test_it_competes_only_when_named_and_not_in_an_ensemble():
    assert "openvino" not in [backend.name for backend in choose_target(TuneOptions(), BACKENDS).every_backend]
    with pytest.raises(BadInputError, match="only in a glue"):
        choose_target(TuneOptions(("openvino",), device="cpu", layout="ensemble"), BACKENDS)
    target = choose_target(TuneOptions(("onnxruntime", "openvino"), device="cpu", layout="ensemble"), BACKENDS)
    assert [backend.name for backend in target.every_backend] == ["onnxruntime"]
    assert target.notes == (f"OpenVINO was not tried: on Triton {target.release.name} it runs only in a glue.",)


def test_its_telemetry_is_not_imported():
    code = "from aitune_triton.backends.openvino.runner import *; import_openvino(); print(*sys.modules)"
    assert "openvino_telemetry." not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_it_runs_calibrated_int8(tmp_path):
    module, options = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1)), {"precisions": ("int8",)}
    tuning = tuned(module, [torch.rand(2, 3, 8, 8)], tmp_path, (OpenVino(),), layout="glue", **options)
    (attempt,) = (attempt for attempt in tuning.attempts if attempt.candidate == "openvino int8")
    assert attempt.status in ("passed", "chosen"), attempt.reason
    assert 1e-5 < attempt.largest_error < 0.05
