import json

import pytest

from aitune_triton.errors import BadInputError
from aitune_triton.runtime.specs import Field, Interface, Kind
from aitune_triton.validate.requests_file import read_requests

INTERFACE = Interface(
    (Field("ids", "int8", (-1, -1)), Field("text", "bytes", (-1,), kind=Kind.TEXT_ROWS)), {}, max_batch_size=8
)


def read(folder, content):
    (path := folder / "my requests.json").write_bytes(content)
    return [{name: array.tolist() for name, array in request.items()} for request in read_requests(path, INTERFACE)]


@pytest.mark.parametrize(
    "entry",
    [
        {"ids": [1, 2], "text": ["é"]},
        {"ids": {"content": [1, 2], "shape": [2]}, "text": {"b64": "AgAAAMOp"}},
        [{"ids": {"content": {"b64": "AQI="}, "shape": [2]}, "text": ["é"]}],
    ],
)
def test_each_form_as_windows_saves_it(entry, tmp_path):
    text = json.dumps({"data": [entry]}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert read(tmp_path, text.encode("utf-8-sig")) == [{"ids": [[1, 2]], "text": ["é".encode()]}]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ids": [1.5]}, "flat list of int8"),
        ({"ids": [300]}, "int8"),
        ({"ids": {"content": [1], "shape": [2]}}, "do not fill"),
        ({"ids": {"content": [1], "shape": [1, 1]}}, "the model takes"),
        ({"text": {"b64": "aGVsbG8="}}, "its length"),
        ({"other": [1]}, "the model's inputs are"),
    ],
)
def test_a_bad_request_is_named(change, words, tmp_path):
    good = {"ids": [1], "text": ["a"]}
    with pytest.raises(BadInputError, match=f"Request 2 of .*{words}"):
        read(tmp_path, json.dumps({"data": [good, good | change]}).encode())


@pytest.mark.parametrize("content", [b"", b"[]", b'{"data": []}', b'{"data": [[]]}', b"\xff"])
def test_a_file_without_requests_is_no_pass(content, tmp_path):
    with pytest.raises(BadInputError, match=r"my requests\.json"):
        read(tmp_path, content)
