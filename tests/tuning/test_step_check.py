"""Generation in 16 bits, with graphs whose logits are made to differ from PyTorch's."""

import contextlib
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from aitune_triton import AccuracyGate
from aitune_triton.api.live_object import as_user_model
from aitune_triton.backends.table import BACKENDS
from aitune_triton.backends.target import choose_target
from aitune_triton.checks.comparison import Judge
from aitune_triton.records.options import BuildOptions, TuneOptions
from aitune_triton.records.stored_calls import EntryCall
from aitune_triton.records.tolerance import Tolerance
from aitune_triton.runtime.specs import Interface
from aitune_triton.tuning import whole_answers
from aitune_triton.validate.answers import check_answers
from aitune_triton.workflow.stopwatch import Stopwatch
from aitune_triton.workflow.tuning_driver import tune_model


class Tied(nn.Module):
    """Tokens 0 and 1 always have the same logit, so PyTorch picks 0."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Embedding.from_pretrained(torch.tensor([[1.0, 1.0, 0.0]] * 3).half())

    def forward(self, tokens):
        return self.logits(tokens)


def generate(model, token):
    made = []
    for _ in range(12):
        made.append(token := model(token).argmax(1))
    return torch.stack(made, 1)


def same_tokens(expected, actual):
    return float(torch.equal(*expected, *actual))


def tuning_with(error, folder, monkeypatch, gate=None, **options):
    """In whole answers, the graph adds `error` to the logit of token 1, at every seventh step."""
    open_routes, steps = whole_answers.open_routes, itertools.count()

    def off(runner):
        def run(feed):
            outputs = runner(feed)
            outputs["output.0"][:, 1] += error * (next(steps) % 7 == 6)
            return outputs

        return run

    monkeypatch.setattr(whole_answers, "open_routes", lambda *given: [(c, off(r)) for c, r in open_routes(*given)])
    options = TuneOptions(("onnxruntime",), layout="glue", min_share=0, max_depth=0, max_batch_size=2, **options)
    build = BuildOptions("model", folder / "repo", folder, options, perf=False, cache=False)
    with as_user_model(Tied(), [torch.tensor([2])], {"run": generate}) as model:
        model = replace(model, accuracy_gate=gate)
        return tune_model(model, build, choose_target(options, BACKENDS), folder / "tuning", Stopwatch()).tuning


def test_a_near_tie_may_flip_and_the_report_says_so(tmp_path, monkeypatch):
    tuning = tuning_with(0.002, tmp_path, monkeypatch)
    assert [module.candidate for module in tuning.modules] == ["onnxruntime fp16"]
    assert tuning.tolerance.min_equal_share is not None
    assert any("near tie" in note for note in tuning.notes)


@pytest.mark.parametrize(
    ("error", "options", "reason"),
    [
        (-0.5, {}, "in one step, 'result' differs from PyTorch's by up to 0.5"),
        (0.002, {"rtol": 0.01}, "'output' differs from PyTorch's in"),
        (0.002, {"gate": AccuracyGate(same_tokens, lambda: [torch.tensor([0, 1])], at_least=1)}, "at least 1"),
    ],
    ids=["a wrong logit that changes no token", "a tolerance of the user's", "a gate"],
)
def test_the_graph_is_dropped_for(error, options, reason, tmp_path, monkeypatch):
    assert reason in tuning_with(error, tmp_path, monkeypatch, **options).left_in_pytorch[""]


@pytest.mark.parametrize(("equal", "passes"), [(4, True), (2, False)])
def test_a_server_must_still_give_a_share_of_pytorchs_answers(equal, passes):
    calls = [EntryCall({"n": np.array([n])}, {"output": np.array([0, 0])}, "a sample", True) for n in range(12)]
    entry = SimpleNamespace(url="", name="", version=1, interface=Interface((), {}), statistics=lambda _: {})
    entry.connect = lambda: contextlib.nullcontext(SimpleNamespace(is_model_ready=lambda *_, **__: True))
    entry.send = lambda _, request: {"output": np.array([0, int(request["n"][0] >= equal)])}
    judge = Judge(entry.interface, Tolerance(0.01, 0.01, min_equal_share=0.25))
    validation = check_answers(entry, calls, judge, crowded=False)
    assert (validation.with_other_tokens, not validation.failures) == (12 - equal, passes)
