"""The glue's own logic, on live functions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aitune_triton.capture.survey.surveyor import survey_model
from aitune_triton.records.capture import UserModel
from aitune_triton.records.options import TuneOptions
from aitune_triton.runtime.pipeline import Pipeline
from aitune_triton.runtime.values.calls import flatten_call
from aitune_triton.runtime.values.class_names import ClassTable
from aitune_triton.runtime.values.messages import Request
from aitune_triton.runtime.values.wire import to_wire
from aitune_triton.runtime.worker.glue import Glue
from aitune_triton.runtime.worker.row_watch import RowWatch
from aitune_triton.runtime.worker.tally import Tally
from aitune_triton.tuning.cache import NoCache
from tests.support.clients import as_request

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

TEXTS = [{"text": ["a b"]}, {"text": ["b", "a a b c"]}]
TENSORS = [{"x": torch.ones(1, 2)}, {"x": torch.rand(3, 2)}]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2, "c": 3}, unk_token="c"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
        self.scale = 1

    def forward(self, x):
        return x.reshape(x.shape[0], -1).sum(1) * self.scale


class Served:
    """A surveyed model behind a glue, with the rows of each call of its module."""

    def __init__(self, samples, **steps):
        self.pipeline = Pipeline(Model(), steps)
        self.survey, _ = survey_model(UserModel(self.pipeline, samples), TuneOptions(), NoCache(), measures=False)
        self.rows = []
        self.pipeline.model.register_forward_pre_hook(self._note_rows, with_kwargs=True)
        self.warnings = []
        link = SimpleNamespace(are_cancelled=lambda places: False, log_warning=self.warnings.append, tally=Tally())
        self._glue = Glue(lambda _: self.pipeline, self.survey.interface, link)

    def _note_rows(self, module, args, kwargs):
        self.rows.append(len((*args, *kwargs.values())[0]))

    def answers(self, *calls):
        self.rows.clear()
        outcomes = self._glue.execute([Request(to_wire(as_request(call), batches=True), {}) for call in calls])
        return [o if isinstance(o, Exception) else o["output"].ravel().tolist() for o in outcomes]


def ids_of(model, text):
    return model.tokenizer(text, padding=True, return_tensors="pt")["input_ids"]


def blind(model, text):
    return model(ids_of(model, text))


def decodes_into_the_result(model, text):
    return model.tokenizer.batch_decode(model(ids_of(model, text))[:, None].clamp(max=3))


def works_on_decoded_text(model, text):
    lines = decodes_into_the_result(model, text)
    return lines if "never" not in lines else [""] * len(lines)


def reads_plain_tokens(model, text):
    ids = model.tokenizer(text, padding=True)["input_ids"]
    return model(torch.tensor(ids) * (2 if max(map(len, ids)) > 5000 else 1))


def reads_the_text(model, text):
    return blind(model, text) * (1 if "".join(text).isascii() else 2)


def fills_a_template(model, text):
    prompts = [f"a {line.strip()}" for line in text]
    return model(model.tokenizer(prompts, padding=True, return_tensors="pt")["input_ids"])


def reads_its_templates(model, text):
    prompts = [f"a {line}" for line in text]
    return blind(model, text) * (1 if "".join(prompts).isascii() else 2)


def reads_tokens_of_templates(model, text):
    ids = model.tokenizer([f"a {line}" for line in text], padding=True)["input_ids"]
    return model(torch.tensor(ids) * (2 if max(map(len, ids)) > 5000 else 1))


def steers_by_padding(model, text):
    ids = ids_of(model, text)
    blocks = ids.shape[1] // 100
    return model(ids) * (2 if blocks > 50 else 1)


def reads_values(model, x):
    return model(x) * (2 if 77.0 in x.flatten().tolist() else 1)


def reads_through_numpy(model, x):
    return model(x) * (2 if (np.asarray(x) == 77).any() else 1)


def counts_rows(model, x):
    return model(x) * (2 if len(x) == 7 else 1)


def only_checks(model, x):
    if (x > 1e9).any():
        raise ValueError("too large")
    return model(x.view(x.size(0), -1)) * (2 if x.shape[1] == 7 else 1)


def pads_to_the_longest_row(model, x, lengths):
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return torch.nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0] + model(x)[:, None]


@pytest.mark.parametrize(
    ("run", "samples", "words"),
    [
        (blind, TEXTS, None),
        (decodes_into_the_result, TEXTS, None),
        (only_checks, TENSORS, None),
        (fills_a_template, TEXTS, None),
        (reads_its_templates, TEXTS, "iterates over the rows"),
        (reads_tokens_of_templates, TEXTS, "rows that a library gave back"),
        (works_on_decoded_text, TEXTS, "rows that a library gave back"),
        (reads_plain_tokens, TEXTS, "rows that a library gave back"),
        (reads_the_text, TEXTS, "run() iterates over the rows (test_glue.py, line"),
        (steers_by_padding, TEXTS, "a size that merging changes"),
        (reads_values, TENSORS, "values into Python"),
        (reads_through_numpy, TENSORS, "values into Python"),
        (counts_rows, TENSORS, "the number of rows"),
        (pads_to_the_longest_row, [{"x": torch.rand(2, 5), "lengths": torch.tensor([5, 5])}], "shape of a row's"),
    ],
)
def test_only_python_that_cannot_see_rows_is_merged(run, samples, words):
    reason = Served(samples, run=run).survey.why_not_merged
    assert reason is None if words is None else words in reason


def test_a_watched_size_reaches_a_graph_as_a_plain_number():
    with RowWatch(rows=2, pads=False).watching():
        call = flatten_call({"rows": torch.ones(2).shape[0] * 3}, ClassTable())
    assert call.signature == flatten_call({"rows": 6}, ClassTable()).signature


def test_the_glue_merges_templates():
    served = Served(TEXTS, run=fills_a_template)
    assert (served.answers({"text": ["b"]}, {"text": ["c c"]}), served.rows) == ([[3], [7]], [2])


def test_a_branch_that_no_sample_took_is_caught_in_the_merged_call():
    def run(model, text, mode):
        return reads_the_text(model, text) if mode == "rare" else blind(model, text)

    served = Served([sample | {"mode": "usual"} for sample in TEXTS], run=run)
    assert served.answers({"text": ["b"], "mode": "usual"}, {"text": ["é"], "mode": "usual"}) == [[2], [3]]
    assert served.rows == [2]
    assert served.answers({"text": ["b"], "mode": "rare"}, {"text": ["é"], "mode": "rare"}) == [[2], [6]]
    assert "iterates over the rows" in served.warnings[0]


def lengths(model, text):
    return {"x": torch.tensor([[len(line) * (1.0 if "".join(text).isascii() else -1.0)] for line in text])}


def test_steps_that_read_rows_run_for_each_request_around_one_call():
    served = Served(TEXTS, preprocess=lengths, postprocess=lambda model, sums: [f"{n:g}" for n in sums.tolist()])
    assert served.survey.interface.merge_plan.alone.keys() == {"preprocess", "postprocess"}
    assert served.answers({"text": ["abc"]}, {"text": ["é", "ab"]}) == [[b"3"], [b"-1", b"-2"]]
    assert served.rows == [3]


def test_a_setting_that_one_request_leaves_does_not_reach_another():
    def preprocess(model, text):
        model.scale = 10 if text[0] == "loud" else 1
        return lengths(model, text)

    served = Served(TEXTS, preprocess=preprocess)
    assert served.answers({"text": ["loud"]}, {"text": ["ab"]}) == [[40], [2]]
    assert "keeps a value" in served.warnings[0]


def test_a_large_request_runs_in_pieces_and_its_python_sees_it_whole():
    served = Served(TEXTS, preprocess=lengths)
    assert served.survey.interface.accepted_rows == 1024
    assert served.answers({"text": ["ab"] * 19 + ["é"]}) == [[-2] * 19 + [-1]]
    assert served.rows == [8, 8, 4]


@pytest.fixture(scope="module")
def scaled():
    def run(model, x, scale):
        assert (x >= 0).all()
        return model(x) * scale

    return Served([{"x": torch.ones(n, n, dtype=torch.int64), "scale": n} for n in (1, 2)], run=run)


calls = st.builds(
    lambda rows, width, first, scale: {"x": torch.arange(first, first + rows * width).view(rows, -1), "scale": scale},
    st.integers(1, 10),
    st.integers(1, 2),
    st.integers(-2, 20),
    st.integers(1, 2),
)


@given(st.lists(calls, min_size=1, max_size=12))
def test_each_request_gets_its_own_answer_or_error(scaled, waiting):
    assert scaled.survey.interface.merges
    for call, got in zip(waiting, scaled.answers(*waiting), strict=True):
        if (call["x"] < 0).any():
            assert isinstance(got, AssertionError)
        else:
            assert got == (call["x"].sum(1) * call["scale"]).tolist()
