import numpy as np
import pytest
import torch

from aitune_triton import AccuracyGate
from tests.support.commands import build, read_report, run

# One input of `wide` is thousands of times the others, and has no weight. In int8 it drowns them.
NETWORK = """
from aitune_triton import AccuracyGate

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide, self.last = nn.Linear(32, 32), nn.Linear(33, 32), nn.Linear(32, 4, bias=False)
        self.wide.weight.data[:, 0] = 0

    def forward(self, x):
        x = self.first(x)
        return self.last(self.wide(torch.cat([x[:, :1].tanh() * 5000, x], 1)).tanh()).argmax(1)

def load_model(): return Network().eval()
def sample_inputs(): return [torch.randn(8, 32) for _ in range(4)]

def held_out():
    draw = torch.Generator().manual_seed(1)
    return [torch.randn(8, 32, generator=draw) for _ in range(12)]

def agreement(expected, actual):
    return (torch.cat(expected) == torch.cat(actual)).float().mean()
"""


def only_static_int8_and_it_wins():
    """A tiny network is no faster in int8."""
    from aitune_triton.backends.base import Backend
    from aitune_triton.tuning import module_tuner

    every = Backend.conversions
    Backend.conversions = lambda *given: [way for way in every(*given) if "weights" not in way.name]
    module_tuner.rank = lambda costs: list(costs)[::-1]


def test_the_layer_that_hurts_stays_in_float_until_the_gate_passes(tmp_path):
    gate = "accuracy_gate = AccuracyGate(agreement, held_out, at_least=0.9)"
    outcome = build(tmp_path, NETWORK + gate, "--precision=int8", prepare=[only_static_int8_and_it_wins]).ok()
    report = read_report(tmp_path)
    attempts = {attempt["candidate"].removeprefix("onnxruntime "): attempt for attempt in report["attempts"]}
    assert {name: attempt["status"] for name, attempt in attempts.items()} == {
        "fp32": "passed",
        "int8": "failed",
        "int8 with 10% in fp32": "chosen",
        "int8 dynamic": "not run",
    }
    assert attempts["int8"]["score"] < 0.9 <= attempts["int8 with 10% in fp32"]["score"]
    assert report["models"][0]["why_not_merged"] is None
    assert report["validation"]["accuracy"]["score"] >= 0.9
    assert "on 12 held-out samples, where at least 0.9 is asked" in outcome.out
    verdicts = [part.partition("\n")[2] for part in outcome.err.split("as onnxruntime ")[1:]]
    assert "It agrees with PyTorch" in verdicts[0]
    assert "They have the form of PyTorch's" in verdicts[1]
    assert not any("with PyTorch" in verdict for verdict in verdicts[1:]), "under a gate, no value was compared"
    assert "served requests have the form of PyTorch's answers. Served" in outcome.out
    plot = (tmp_path / "report.html").read_text().partition('id="accuracy"')[2]
    assert "onnxruntime int8, failed" in plot
    assert "Served, agreement is" in run("verify", tmp_path / "repo").ok().out


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ("agreement, lambda: SAME, at_least=0.9", "calibrates on sample 1 of accuracy_gate"),
        ("agreement, held_out, at_most=0.5", "PyTorch itself fails accuracy_gate: agreement is 1"),
        ("lambda expected, actual: None, held_out, at_least=0.9", "must return one finite number"),
        ("agreement, lambda: [torch.ones(1, 5)], at_least=0.9", "exception on sample 1 of accuracy_gate"),
        ("agreement, lambda: [torch.ones(1, 32).long()], at_least=0.9", "In accuracy_gate: Sample 1 does not fit"),
    ],
    ids=["calibrated on", "out of reach", "no number", "another shape", "another dtype"],
)
def test_a_gate_that_cannot_judge_is_refused(gate, message, tmp_path):
    source = f"{NETWORK}\nSAME = sample_inputs()\nsample_inputs = lambda: SAME\naccuracy_gate = AccuracyGate({gate})"
    outcome = build(tmp_path, source, "--precision=int8")
    assert (outcome.code, message in outcome.err) == (2, True), outcome.said


LABELLED = """
from aitune_triton import AccuracyGate

def load_model(sign: int = 1):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(sign)
    return layer

def sample_inputs(): return [torch.tensor([[2.0], [-1.0], [4.0], [-3.0]])]
def accuracy(expected, actual): return ((actual[0][:, 0] > 0) == torch.tensor([True, False, True, True])).float().mean()
accuracy_gate = AccuracyGate(accuracy, sample_inputs, at_least=0.7)
"""


def test_a_gate_runs_in_full_precision_too(tmp_path):
    flipped = build(tmp_path, LABELLED, "--set=sign=-1")
    assert (flipped.code, "fails accuracy_gate: accuracy is 0.25" in flipped.err) == (2, True), flipped.said
    assert not (tmp_path / "repo").exists()
    build(tmp_path, LABELLED).ok()
    assert read_report(tmp_path)["validation"]["accuracy"]["score"] == 0.75


@pytest.mark.parametrize(
    ("declaration", "message"),
    [("gate = AccuracyGate", "Name it accuracy_gate"), ("accuracy_gate = lambda: AccuracyGate", "not a function")],
)
def test_a_gate_that_would_not_run_is_refused(declaration, message, tmp_path):
    outcome = build(tmp_path, LABELLED.replace("accuracy_gate = AccuracyGate", declaration))
    assert (outcome.code, message in outcome.err) == (2, True), outcome.said


@pytest.mark.parametrize("bounds", [{}, {"at_least": 0, "at_most": 1}, {"at_least": "high"}])
def test_a_gate_has_one_bound(bounds):
    with pytest.raises(ValueError, match="at_least or at_most"):
        AccuracyGate(np.mean, lambda: [torch.ones(1)], **bounds)
