"""One served glue, under bad requests, unloading and cancellation."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from aitune_triton.records.manifest import read_manifests
from tests.support.clients import connected, infer, texts, wait_until
from tests.support.commands import build

pytestmark = pytest.mark.xdist_group("holding up")

SOURCE = """
import time

def load_model():
    return nn.Embedding.from_pretrained(torch.arange(100.0)[:, None])

def run(model, ids, word):
    for _ in range(100_000 if word == ["endless"] else 1):
        time.sleep(0.002)
        found = model(ids)
    return {"sum": found.sum((1, 2)), "word": [row.upper() for row in word]}

def sample_inputs():
    return [(torch.tensor([[1, 2]]), ["a"]), (torch.tensor([[3, 4, 5], [6, 7, 8]]), ["b", "cd"])]
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("holding")
    build(folder, SOURCE).ok()
    with connected(folder / "repo", ["--model-control-mode=explicit", "--load-model=*"]) as client:
        client.entry = client.server.entry(*read_manifests(folder / "repo"))
        (client.part,) = client.entry.models[1:]
        yield client


def ask(client, token=1, word="a", dtype="int64"):
    try:
        answer = infer(client, {"ids": np.array([[token, 1]], dtype), "word": texts(word)})
    except InferenceServerException as error:
        return error.message()
    return answer["sum"].item(), answer["word"].item()


def runs(client, model):
    return client.entry.statistics(client)[model].execution_count


def test_a_bad_request_does_not_fail_its_neighbours(client):
    bad = [{"token": 100}, {"token": -1}, {"word": b"\xff"}, {"dtype": "int32"}]
    requests = [bad[n // 10 % 4] if n % 10 == 0 else {"token": n % 100, "word": f"é{n}"} for n in range(640)]
    before = runs(client, client.part)
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda request: ask(client, **request), requests))
    for n, answer in enumerate(answers):
        assert isinstance(answer, str) if n % 10 == 0 else answer == (n % 100 + 1, f"É{n}".encode())
    assert "'word'" in answers[20]
    assert before < runs(client, client.part) < before + 500, "the 576 good ones were batched"


def test_requests_name_an_unloaded_part_and_recover(client):
    client.unload_model(client.part)
    wait_until(lambda: not client.is_model_ready(client.part))
    try:
        assert client.part in ask(client)
    finally:
        client.load_model(client.part)
    assert ask(client) == (2, b"A")


def test_a_cancelled_request_stops_at_a_module_call(client):
    inputs = [
        triton.InferInput("ids", [1, 2], "INT64").set_data_from_numpy(np.ones((1, 2), "int64")),
        triton.InferInput("word", [1, 1], "BYTES").set_data_from_numpy(texts("endless")),
    ]
    before, ended = runs(client, client.part), threading.Event()
    call = client.async_infer("model", inputs, lambda result, error: ended.set())
    wait_until(lambda: runs(client, client.part) > before + 3)
    call.cancel()
    assert ended.wait(60)
    assert ask(client) == (2, b"A")
    assert runs(client, client.part) - before < 50_000
