"""What the survey finds out about state, and about the claim of `batch_requests`."""

import pytest
import torch

from aitune_triton import RefusedError
from aitune_triton.capture.survey.surveyor import survey_model
from aitune_triton.errors import BadInputError
from aitune_triton.records.options import TuneOptions
from aitune_triton.records.user_model import UserModel
from aitune_triton.runtime.pipeline import Pipeline
from aitune_triton.tuning.cache import NoCache

TEXTS = [{"text": ["ab"]}, {"text": ["b", "a a b c"]}]
TENSORS = [{"x": torch.ones(1, 2)}, {"x": torch.rand(3, 2)}]


class Sum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.table, self.is_ready, self.last, self.hidden = 1, None, False, None, {}

    def forward(self, x):
        return x.reshape(len(x), -1).sum(1) * self.scale


def survey(run, samples, model=None, **declared):
    user_model = UserModel(Pipeline(model or Sum(), {"run": run}), samples, **declared)
    return survey_model(user_model, TuneOptions(), NoCache(), measures=False)[0]


def padded(text):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor([1, *row.encode()]) for row in text], batch_first=True)


def test_a_true_claim_is_accepted():
    assert survey(lambda model, text: model(padded(text)), TEXTS, batch_requests=True).allows_batch_requests


def refuses_zeros(model, x):
    if not x.any():
        raise RefusedError("all zero")
    return model(x)


@pytest.mark.parametrize(
    ("run", "samples", "words"),
    [
        (lambda model, text: model(padded(text)[:, -48:]), TEXTS, "changes beside the characters of 'text' at"),
        (lambda model, x: model(x / x.max()), TENSORS, "changes with the rows beside it"),
        (refuses_zeros, TENSORS, "fails alone, and is answered beside"),
        (lambda model, x: (yield model(x)), TENSORS, "yields"),
    ],
)
def test_a_false_claim_stops_the_build(run, samples, words):
    with pytest.raises(BadInputError, match=f"batch_requests is set.*{words}"):
        survey(run, samples, batch_requests=True)


def test_what_the_first_call_sets_up_stays_and_what_it_sets_for_itself_does_not():
    def run(model, x, style):
        model.scale = {"loud": 10}.get(style, model.scale)
        answer = model(x)
        if not model.is_ready:
            model.table, model.is_ready = torch.ones(3), True
        model.last = answer
        return answer

    model = Sum()
    found = survey(run, [sample | {"style": "loud"} for sample in TENSORS], model)
    assert found.set_up.undone == ("last", "scale")
    assert (model.scale, model.last, model.is_ready, model.table.tolist()) == (1, None, True, [1, 1, 1])


def test_a_flag_that_guards_the_set_up_stays_with_it_and_a_setting_beside_it_does_not():
    def run(model, x):
        model.scale = 5
        if not model.is_ready:
            model.table, model.is_ready = torch.ones(3), True
        return model(x)

    assert survey(run, TENSORS).set_up.undone == ("scale",)


@pytest.mark.parametrize("read", [lambda hidden, caller: hidden[caller], lambda hidden, caller: hidden.get(caller, 0)])
def test_state_that_only_the_other_value_of_a_flag_reads_is_refused(read):
    def run(model, x, caller, start):
        model.hidden[caller] = model(x).sum() + (0 if start else read(model.hidden, caller))
        return model.hidden[caller]

    with pytest.raises(BadInputError, match=r"depends on earlier calls.*hidden.*start_sequence"):
        survey(run, [sample | {"caller": "a", "start": True} for sample in TENSORS])


def test_a_cache_that_changes_no_answer_is_fine():
    def run(model, x, verbose):
        return model.hidden.setdefault(str(x.tolist()), model(x))

    assert survey(run, [sample | {"verbose": False} for sample in TENSORS]).interface.merges
