"""Annotations and defaults decide the entry's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, TypedDict

import numpy as np
import pytest
import torch

from aitune_triton.capture.loading.samples import as_requests, read_samples
from aitune_triton.runtime.pipeline import Pipeline
from aitune_triton.runtime.values.refusal import RefusedError
from aitune_triton.runtime.values.wire import request_from_wire

if TYPE_CHECKING:
    from decimal import Decimal


class Turn(TypedDict):
    role: str
    content: str | list[dict]


@dataclass
class Options:
    weight: float
    tags: list[str]


def chat(
    model,
    messages: list[Turn],
    heat: float = 0,
    keep=1.0,
    stop: str | Sequence[str] | None = None,
    mode: Literal["fast", "slow"] = "fast",
    limit: int | None = None,
    size=(3, 4),
    mask: torch.Tensor | None = None,
    _private=1,
):
    return torch.ones(1)


TURN = {"role": "user", "content": "Hello"}
TURN_AS_JSON = b'{"role": "user", "content": "Hello"}'


def read(run, *calls):
    pipeline = Pipeline(torch.nn.Identity(), {"run": run})
    return pipeline, read_samples(pipeline, calls, max_depth=0)


def inputs_of(samples):
    return {field.name: (field.dtype, field.shape, field.optional) for field in samples.interface.inputs}


def received(pipeline, samples, parameters=None, **sent):
    """Gives the arguments that the first step gets for a request."""
    arrays = {name: np.array(rows, object if isinstance(rows[0], bytes) else None) for name, rows in sent.items()}
    return pipeline.arguments(request_from_wire(arrays, samples.interface, parameters), samples.interface)


@pytest.fixture(scope="module")
def served():
    return read(chat, {"messages": [TURN, TURN], "heat": 0})


def test_every_default_that_the_wire_carries_is_an_optional_input(served):
    assert inputs_of(served[1]) == {
        "messages": ("bytes", (-1,), False),
        "heat": ("float64", (), True),
        "keep": ("float64", (), True),
        "stop": ("bytes", (-1,), True),
        "mode": ("bytes", (), True),
        "limit": ("int64", (), True),
        "size.0": ("int64", (), True),
        "size.1": ("int64", (), True),
    }
    assert served[1].notes == ("Clients cannot set 'mask'. To make a parameter an input, give it in a sample.",)


def test_the_step_gets_what_was_sent_and_its_own_defaults_otherwise(served):
    assert received(*served, messages=[TURN_AS_JSON]) == {"messages": [TURN]}
    arguments = received(*served, {"limit": 7, "keep": "0.25"}, messages=[TURN_AS_JSON] * 3, stop=[b"."], heat=[0.5])
    assert arguments == {"messages": [TURN] * 3, "limit": 7, "keep": 0.25, "stop": ["."], "heat": 0.5}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'"Hello"', r"messages\[1\] must be of type object, not string"),
        (b"null", r"messages\[1\] must be of type object, not null"),
        (b'{"role": "user"}', r"messages\[1\] has no 'content'"),
        (b'{"role": "user", "content": 5}', r"messages\[1\].content must be of type string or array, not integer"),
        (b'{"role": "user", "content": [true]}', r"messages\[1\].content\[0\] must be of type object, not boolean"),
    ],
)
def test_a_row_of_another_type_is_refused_by_name(served, row, message):
    with pytest.raises(RefusedError, match=message):
        received(*served, messages=[TURN_AS_JSON, row])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"top_k": 3}, "no input 'top_k'; its inputs are messages, heat"),
        ({"_private": 2}, "no input '_private'"),
        ({"stop": "."}, "'stop' takes several values"),
        ({"heat": 1}, "'heat' was sent both"),
        ({"limit": "many"}, "'limit' must be int64"),
    ],
)
def test_a_parameter_that_nothing_would_read_is_refused(served, parameters, message):
    with pytest.raises(RefusedError, match=message):
        received(*served, parameters, messages=[TURN_AS_JSON], heat=[0.5])


def test_a_conversation_is_held_to_the_limit_of_one_text(served):
    messages = np.array([TURN_AS_JSON + b" " * 2**20] * 4, object)
    with pytest.raises(RefusedError, match="'messages' is over the limit of 4 MiB"):
        request_from_wire({"messages": messages}, replace(served[1].interface, api="chat"))


def test_the_seed_and_tritons_own_parameters_pass_and_leave_a_default_alone():
    def run(model, x, seed: int = 5):
        return x

    parameters = {"seed": 1, "priority": 1, "timeout": 9, "sequence_id": 2, "triton_enable_empty_final_response": True}
    assert received(*read(run, {"x": 1}), parameters, x=[2]) == {"x": 2}


def test_annotations_reach_into_dicts_and_dataclasses_and_hold_for_further_samples():
    def run(model, table: dict[str, list[float]], options: Options, names: list[str]):
        return torch.ones(1)

    call = {"table": {"age": [30, 40]}, "options": Options(1, ["a"]), "names": []}
    pipeline, samples = read(run, call)
    assert inputs_of(samples) == {
        "table.age": ("float64", (-1,), False),
        "options.weight": ("float64", (), False),
        "options.tags": ("bytes", (-1,), False),
        "names": ("bytes", (-1,), False),
    }
    (request,) = as_requests(pipeline, [call], samples.interface)
    assert pipeline.arguments(request, samples.interface) == call


def test_the_samples_decide_where_an_annotation_is_wrong_or_cannot_be_read():
    def run(model, count: int, rows: list[dict[str, str]], pair: list[torch.Tensor], price: Decimal):
        return torch.ones(1)

    pipeline, samples = read(run, {"count": 0.5, "rows": [{"a": 1}], "pair": [torch.ones(2)], "price": 3})
    assert inputs_of(samples) == {
        "count": ("float64", (), False),
        "rows": ("bytes", (-1,), False),
        "pair.0": ("float32", (2,), False),
        "price": ("int64", (), False),
    }
    assert pipeline.arguments(samples.kept[0].request, samples.interface)["rows"] == [{"a": 1}]


def test_a_request_that_leaves_a_parameter_out_gets_the_default_even_if_a_sample_gives_none():
    def run(model, x, limit: int | None = 50):
        return x

    assert received(*read(run, {"x": 1, "limit": None}, {"x": 2}), x=[3]) == {"x": 3}
    pipeline, samples = read(run, {"x": 1, "limit": None})
    assert received(pipeline, samples, x=[3]) == {"x": 3, "limit": None}
    assert "without 'limit' gets None" in samples.notes[0]


def test_a_default_of_forward_is_an_input_only_if_a_sample_gives_it():
    class Net(torch.nn.Module):
        def forward(self, x, mask=None, gain: float = 2, detailed=False):
            return x * gain

    pipeline = Pipeline(Net(), {})
    samples = read_samples(pipeline, [{"x": torch.ones(2), "mask": torch.ones(2)}], max_depth=0)
    assert inputs_of(samples) == {"x": ("float32", (2,), False), "mask": ("float32", (2,), False)}
    assert "cannot set 'gain', 'detailed'" in samples.notes[0]
    with pytest.raises(RefusedError, match="no input 'gain'"):
        received(pipeline, samples, {"gain": 3}, x=[1.0, 2.0], mask=[1.0, 1.0])
    samples = read_samples(pipeline, [{"x": torch.ones(2), "gain": 3}], max_depth=0)
    assert inputs_of(samples)["gain"] == ("float64", (), True)
