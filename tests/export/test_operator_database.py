"""A slice of `benchmarks.operators`, and the list that it writes."""

import pytest
import torch

from benchmarks.operators import path, trial
from benchmarks.operators.subjects import Case, Subject, database_subjects

SLICE = (
    "atan2 float32",
    "floor_divide float32",
    "remainder int64",
    "max.reduction_with_dim float32",
    "topk int64",
    "logaddexp float32",
    "diagonal int64",
    "where bool",
    "softmax float32",
    "index_add int64",
)


@pytest.mark.parametrize("title", SLICE)
def test_the_graph_agrees_with_pytorch_or_declines(title):
    result = trial.try_subject(next(subject for subject in database_subjects() if subject.title == title))
    assert result.agreed
    assert (result.wrong, result.not_exported) == ([], [])


def test_the_harness_notices_a_wrong_translation(monkeypatch):
    monkeypatch.setattr("aitune_triton.export.onnx_export.LOWERINGS", ())
    subject = Subject("floor", torch.float32, lambda: [Case(lambda x: x // 0.1, [torch.rand(50)])], is_pointwise=True)
    assert trial.try_subject(subject).wrong


def test_an_operator_that_was_never_shown_faithful_is_named():
    assert not path.Exported(lambda x: x.relu().add_(1), torch.ones(2)).notes
    (note,) = path.Exported(lambda x: x.arcsinh().relu(), torch.ones(2)).notes
    assert note.endswith(": arcsinh")
