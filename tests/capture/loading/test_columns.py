import pytest
import torch

from aitune_triton.capture.loading.samples import read_samples
from aitune_triton.errors import BadInputError
from aitune_triton.runtime.pipeline import Pipeline
from aitune_triton.runtime.values.refusal import RefusedError
from tests.support.clients import texts

PIPELINE = Pipeline(torch.nn.Identity(), {"run": lambda model, x: torch.ones(1)})


def read(*values):
    return read_samples(PIPELINE, [{"x": value} for value in values], max_depth=0)


@pytest.mark.parametrize(
    ("values", "fields"),
    [
        (([1], [2, 3]), [("x", "int64", (-1,))]),
        (([1, 2], [2.5]), [("x", "float64", (-1,))]),
        (([{"a": 1}], [{"a": 2, "b": [None]}, {}]), [("x", "bytes", (-1,))]),
        (
            ({"age": [1], "size": [4]}, {"age": [2, 3], "size": [5]}),
            [("x.age", "int64", (-1,)), ("x.size.0", "int64", ())],
        ),
    ],
)
def test_a_list_whose_length_varies_is_one_input(values, fields):
    samples = read(*values)
    assert [(field.name, field.dtype, field.shape) for field in samples.interface.inputs] == fields
    assert tuple(PIPELINE.arguments(sample.request, samples.interface)["x"] for sample in samples.kept) == values


def test_a_list_of_one_length_stays_as_it_was_and_the_user_is_told():
    samples = read([1, 2], [3, 4])
    assert [field.name for field in samples.interface.inputs] == ["x.0", "x.1"]
    assert "samples of different lengths" in samples.notes[0]


def test_a_record_that_is_not_json_is_refused():
    with pytest.raises(RefusedError, match="'x' takes one JSON text a row"):
        PIPELINE.arguments({"x": texts("{oops")[0]}, read([{}], [{}, {}]).interface)


def test_a_frame_comes_back_as_it_was():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"age": pd.Series([3, 4], dtype="int32"), "plan": ["é", "b"], "new": [True, False]})
    samples = read(frame)
    assert [field.name for field in samples.interface.inputs] == ["x.age", "x.plan", "x.new"]
    pd.testing.assert_frame_equal(PIPELINE.arguments(samples.kept[0].request, samples.interface)["x"], frame)
    with pytest.raises(BadInputError, match=r"'x\.plan' is category"):
        read(frame.astype({"plan": "category"}))
