"""The build refuses an `api` that the gateway could not serve."""

import pytest

from aitune_triton.emit.signature import require_fitting_api, require_known_api
from aitune_triton.errors import BadInputError
from aitune_triton.runtime.specs import Field, Interface, Kind
from tests.support.commands import build, linear


def text(name, shape=()):
    return Field(name, "bytes", shape, kind=Kind.TEXT_ROWS if shape else Kind.STRING)


def floats(name, *shape):
    return Field(name, "float32", shape)


@pytest.mark.parametrize(
    ("api", "words"), [("embedding", "one of chat, completions"), ("chat", "messages: list[dict]")]
)
def test_the_build_stops_before_it_tunes(tmp_path, api, words):
    outcome = build(tmp_path, f"{linear()}\napi = {api!r}")
    assert (outcome.code, words in outcome.err, "Tuning" in outcome.said) == (2, True, False)


@pytest.mark.parametrize(
    ("api", "inputs", "outputs", "words"),
    [
        ("completions", [text("prompt"), text("style")], [text("output")], "a default for the parameter 'style'"),
        ("completions", [text("prompt")], [text("a"), text("b")], "under 'text'"),
        ("completions", [text("prompt")], [text("text"), floats("prompt_tokens")], "whole numbers"),
        ("embeddings", [text("a", (-1,)), text("b", (-1,))], [floats("output", -1, 4)], "exactly one parameter"),
        ("embeddings", [text("a", (-1,))], [floats("output", -1, -1, 4)], "one vector a text"),
        ("rerank", [text("query"), text("documents", (2,))], [floats("output", 2)], "of any length"),
        ("rerank", [text("query"), text("documents", (-1,))], [floats("output", -1, 2)], "one score a document"),
        ("transcriptions", [floats("audio", 1, 16000)], [text("output")], "samples of different lengths"),
    ],
)
def test_a_misfit_is_named(api, inputs, outputs, words):
    with pytest.raises(BadInputError, match=words):
        require_fitting_api(Interface(tuple(inputs), {}, tuple(outputs), api=api))


@pytest.mark.parametrize("rate", [0, 16e3, "16k"])
def test_a_sampling_rate_is_a_whole_number(rate):
    with pytest.raises(BadInputError, match="sampling_rate"):
        require_known_api("transcriptions", rate)
