import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aitune_triton.runtime.specs import Field, Interface
from aitune_triton.runtime.values.limits import MAX_REQUEST_BYTES, MAX_TEXT_BYTES
from aitune_triton.runtime.values.merging import answer_together, merge, split_rows
from aitune_triton.runtime.values.refusal import RefusedError
from aitune_triton.runtime.values.wire import request_from_wire, to_wire

requests = st.builds(
    lambda rows, width, first, scale: {
        "x": np.arange(first, first + rows * width).reshape(rows, width),
        "scale": np.array(scale),
    },
    st.integers(1, 4),
    st.integers(1, 2),
    st.integers(-2, 20),
    st.integers(1, 2),
)


def answer(request):
    if (request["x"] < 0).any():
        raise ValueError("negative")
    return {"y": request["x"] * request["scale"]}


@given(st.lists(requests, min_size=1, max_size=12))
def test_each_request_gets_its_own_answer_or_error(waiting):
    for request, got in zip(waiting, answer_together(waiting, answer), strict=True):
        if (request["x"] < 0).any():
            assert isinstance(got, ValueError)
        else:
            assert got["y"].tolist() == answer(request)["y"].tolist()


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6))
def test_splitting_undoes_merging(rows):
    parts = [{"x": np.full((count, 2), number)} for number, count in enumerate(rows)]
    assert [part["x"].tolist() for part in split_rows(merge(parts), rows)] == [part["x"].tolist() for part in parts]


def test_requests_that_agree_are_answered_by_one_call():
    calls = []
    answer_together([{"x": np.ones((2, 3))}] * 4, lambda request: calls.append(request) or request)
    assert [call["x"].shape for call in calls] == [(8, 3)]


@given(requests)
def test_a_request_survives_the_wire(request):
    interface = Interface((Field("x", "int64", (-1, -1)), Field("scale", "int64", ())), {}, max_batch_size=8)
    arrived = request_from_wire(to_wire(request, batches=True), interface)
    assert {name: a.tolist() for name, a in arrived.items()} == {name: a.tolist() for name, a in request.items()}


@pytest.mark.parametrize(
    ("field", "array", "words"),
    [
        (Field("n", "int64", ()), np.array([[1], [2]]), "'n' takes one value"),
        (Field("t", "bytes", (-1,), kind="text"), np.array([b"a" * (MAX_TEXT_BYTES + 1)], object), "'t'.* 4 MiB"),
        (Field("x", "uint8", (-1,)), np.broadcast_to(np.uint8(0), MAX_REQUEST_BYTES + 1), "'x'.* 512 MiB"),
    ],
)
def test_a_refusal_names_the_input_and_the_limit(field, array, words):
    with pytest.raises(RefusedError, match=words):
        request_from_wire({field.name: array}, Interface((field,), {}, max_batch_size=8))
