import torch

from aitune_triton.capture.survey.surveyor import survey_model
from aitune_triton.records.options import TuneOptions
from aitune_triton.records.user_model import UserModel
from aitune_triton.runtime.pipeline import Pipeline
from aitune_triton.tuning.cache import NoCache


def survey_of(run, sample):
    model = UserModel(Pipeline(torch.nn.Identity(), {"run": run}), [sample])
    return survey_model(model, TuneOptions(), NoCache(), measures=False)[0]


def test_a_list_as_long_as_the_rows_by_chance_is_not_tied_to_them():
    def run(model, stop: list[str], text: list[str]):
        return [row.split(stop[0])[0] for row in text]

    survey = survey_of(run, {"text": ["One. Two."], "stop": ["."]})
    assert survey.interface.max_batch_size == 0
    assert [field.shape for field in survey.interface.inputs] == [(-1,), (-1,)]
    assert "'stop' is not the batch axis" in survey.why_not_merged


def test_lists_that_are_paired_row_by_row_still_batch():
    def run(model, first: list[str], second: list[str], between: str):
        return [one + between + other for one, other in zip(first, second, strict=False)]

    assert survey_of(run, {"first": ["a"], "second": ["b"], "between": " "}).interface.max_batch_size > 0


def test_outputs_that_only_an_option_brings_are_in_the_interface():
    def run(model, x, count: int = 2, with_sum=False, with_noise=False, gain: float = 1.0):
        best = {"best": x.topk(count).values * gain, "noise": torch.rand(len(x)) if with_noise else None}
        return best | {"sum": x.sum(1) if with_sum else None}

    survey = survey_of(run, {"x": torch.rand(2, 5)})
    assert {field.name: field.shape for field in survey.interface.outputs} == {"best": (-1, -1), "sum": (-1,)}
    assert not any("gain" in call.request for call in survey.calls)
