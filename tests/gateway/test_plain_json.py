"""Plain JSON, the page, the limits, and the gateway as a command of its own."""

import base64
import http.client
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
import torch
import urllib3

from aitune_triton.server.lifetime import free_ports
from tests.support.clients import eager_pipeline, import_file
from tests.support.commands import run

pytestmark = pytest.mark.xdist_group("gateway")

NESTED = "/v1/models/nested/predict"
POINTS, FILES = [[1, 2.5], [3, 4], [-1, 0]], [b"abc", b"\xff\0", b""]
REQUEST = {"features": {"pair": [POINTS, [2**60, 0, 5]]}, "files": [base64.b64encode(file).decode() for file in FILES]}


def test_values_keep_their_nesting_their_shapes_and_their_types(gateway, in_pytorch):
    status, answer = gateway.send(NESTED, REQUEST | {"scale": 2})
    pair = (torch.tensor(POINTS), torch.tensor([2**60, 0, 5]))
    expected = in_pytorch("nested", features={"pair": pair}, files=FILES, scale=2)
    assert status == 200, answer
    np.testing.assert_allclose(answer["points"], expected["points"], rtol=1e-5)
    np.testing.assert_allclose(answer["stats"]["pair"][0], expected["stats"]["pair"][0], rtol=1e-5)
    assert answer["stats"]["pair"][1] == [2**60 + 1, 1, 6]
    assert answer["records"] == expected["records"]
    assert list(map(base64.b64decode, answer["reversed"])) == expected["reversed"]


def test_files_can_be_uploaded(gateway):
    parts = [("features", json.dumps(REQUEST["features"])), *(("files", ("name.bin", file)) for file in FILES)]
    body, content_type = urllib3.encode_multipart_formdata(parts)
    assert gateway.send(NESTED, body, {"Content-Type": content_type}) == gateway.send(NESTED, REQUEST | {"scale": None})
    assert gateway.send(NESTED, b"no form", {"Content-Type": content_type})[0] == 400


def test_numbers_that_json_lacks_are_strings(gateway):
    assert set(np.ravel(gateway.send(NESTED, REQUEST | {"scale": 0})[1]["points"])) <= {"Infinity", "-Infinity"}
    features = {"pair": [[["NaN", 1]] * 3, [1, 2, 3]]}
    assert gateway.send(NESTED, REQUEST | {"features": features})[1]["points"] == [["NaN"] * 3] * 3


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"scales": 2}, "scales"),
        ({"scale": "2"}, "scale"),
        ({"scale": True}, "scale"),
        ({"scale": [2]}, "scale"),
        ({"files": None}, "files"),
        ({"files": ["file:///a.png"] * 3}, "files"),
        ({"features": 3}, "features"),
        ({"features": {"pair": [POINTS, [1, 2, 3], 4]}}, "features.pair.2"),
        ({"features": {"pair": [[[1, 2], [3], [4, 5]], [1, 2, 3]]}}, "features.pair.0"),
        ({"features": {"pair": [[[1, 2, 3]] * 3, [1, 2, 3]]}}, "features.pair.0"),
        ({"features": {"pair": [[[1, 1e39]] * 3, [1, 2, 3]]}}, "features.pair.0"),
        ({"features": {"pair": [POINTS, [1, 2, 3.5]]}}, "features.pair.1"),
        ({"features": {"pair": [POINTS, [1, 2, 2**63]]}}, "features.pair.1"),
        ({"features": {"pair": [POINTS, [1, 2]]}}, "features.pair.1"),
    ],
)
def test_a_bad_field_is_refused_by_name(gateway, fields, name):
    status, answer = gateway.send(NESTED, REQUEST | fields)
    assert (status, answer["error"]["param"]) == (400, name)
    assert name in answer["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (NESTED, b"{", 400),
        (NESTED, b"[]", 400),
        (NESTED, b'{"scale": ' + b"[" * 5000, 400),
        ("/v1/models/chat/predict", b'{"messages": [' + b"[" * 500 + b"]" * 500 + b"]}", 400),
        (f"{NESTED}?sequence_id=1", REQUEST, 400),
        (f"{NESTED}?version=7", REQUEST, 404),
        ("/v1/models/absent/predict", REQUEST, 404),
        ("/v1/responses", {}, 404),
        ("/v1/embeddings", None, 405),
    ],
    ids=lambda value: str(value)[:40],
)
def test_every_error_has_openais_shape(gateway, path, body, status):
    actual, answer = gateway.send(path, body)
    assert (actual, list(answer["error"])) == (status, ["message", "type", "param", "code"])


def test_a_stream_is_sent_as_events(gateway, in_pytorch):
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    *events, end = gateway.send("/v1/models/chat/predict", request)[1].strip().split("\n\n")
    assert [json.loads(event.removeprefix("data: ")) for event in events] == in_pytorch("chat", **request)
    assert end == "data: [DONE]"


def test_two_sequences_keep_their_own_state(gateway):
    model, ids = eager_pipeline(import_file(Path(__file__).with_name("models") / "remember.py")).model, ("7", "a b")
    steps, states = torch.arange(12.0).reshape(3, 2, 1, 2) / 10, dict.fromkeys(ids)
    for place, inputs in enumerate(steps):
        for sequence, x in zip(ids, inputs, strict=True):
            query = urlencode({"sequence_id": sequence, "sequence_start": place == 0, "sequence_end": place == 2})
            answer = gateway.send(f"/v1/models/remember/predict?{query}", {"x": x.tolist()})[1]
            states[sequence] = model["cell"](x, states[sequence]).detach()
            np.testing.assert_allclose(answer["output"], states[sequence], atol=1e-5)


def test_sequences_and_overload_of_someone_elses_model(gateway):
    def add(number, query):
        return gateway.send(f"/v1/models/total/predict?{query}", {"x": [[number]]})

    assert add(1, "sequence_id=7&sequence_start=true") == (200, {"total": [[1]]})
    assert add(10, "sequence_id=8&sequence_start=true") == (200, {"total": [[10]]})
    assert add(2, "sequence_id=7&sequence_end=true") == (200, {"total": [[3]]})
    assert [add(1, query)[0] for query in ("sequence_id=7", "", "sequence_id=8&sequence_end=maybe")] == [400] * 3
    assert add(-1, "sequence_id=8&sequence_end=1")[0] == 503


@pytest.mark.parametrize("header", [("Content-Length", str(2**40)), ("Transfer-Encoding", "chunked")])
def test_a_large_body_is_refused_before_its_end(gateway, header):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port)
    connection.putrequest("POST", NESTED)
    connection.putheader("Authorization", f"Bearer {gateway.key}")
    connection.putheader(*header)
    connection.endheaders(b"%x\r\n%b\r\n" % (2**20 + 1, bytes(2**20 + 1)))
    assert connection.getresponse().status == 413
    connection.close()


def test_only_probes_and_the_empty_page_need_no_key(gateway):
    stranger = replace(gateway, key="")
    public = ("/health/ready", "/health/live", "/docs", "/docs/swagger-ui-bundle.js")
    assert [stranger.send(path)[0] for path in public] == [200] * 4
    assert [stranger.send(path)[0] for path in ("/openapi.json", "/v1/models", NESTED)] == [401] * 3


def test_the_openapi_document_describes_the_real_requests_and_answers(gateway):
    jsonschema = pytest.importorskip("jsonschema")
    paths = gateway.send("/openapi.json")[1]["paths"]
    assert {"/v1/chat/completions", "/v2/rerank", "/v1/audio/transcriptions"} <= paths.keys()
    operation = paths[NESTED]["post"]
    takes, gives = (
        jsonschema.Draft4Validator(side["content"]["application/json"]["schema"])
        for side in (operation["requestBody"], operation["responses"]["200"])
    )
    takes.validate(REQUEST)
    gives.validate(gateway.send(NESTED, REQUEST)[1])
    assert not takes.is_valid({"features": REQUEST["features"]})
    assert not gives.is_valid({"points": [1, 2, 3]})


def test_alone_it_needs_only_tritons_address_and_finishes_its_work_on_sigterm(gateway, tmp_path):
    alone = replace(gateway, port=free_ports().http, key="")
    command = [sys.executable, "-m", "aitune_triton", "gateway", "--url", gateway.served.url]
    with subprocess.Popen([*command, f"--api-port={alone.port}"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"{alone.url}/v1" in process.stdout.readline()
            assert alone.send(NESTED, REQUEST) == gateway.send(NESTED, REQUEST)
            request = {"messages": [{"role": "user", "content": str(tmp_path / "progress")}], "max_tokens": 40}
            stream = urllib3.request("POST", f"{alone.url}/v1/models/chat/predict", json=request, preload_content=False)
        finally:
            process.terminate()
        assert stream.read().count(b'"text"') == 40
    assert process.returncode == 0


def test_what_cannot_start_says_why(gateway, repository):
    taken, url = f"--api-port={gateway.port}", f"--url={gateway.served.url}"
    for outcome, words in (
        (run("serve", repository, taken), "Change --api-port"),
        (run("gateway", url, taken, AITUNE_TRITON_API_KEY=""), "AITUNE_TRITON_API_KEY is empty"),
        (run("gateway", f"--url=http://{gateway.served.url}", taken), "HOST:PORT"),
    ):
        assert (outcome.code, words in outcome.err) == (2, True), outcome.said
