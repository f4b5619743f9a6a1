"""One served `run` that yields, with its work in a thread as Transformers' streamers have it."""

import contextlib
import http.client
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from aitune_triton.records.manifest import read_manifests
from aitune_triton.server.entry import Entry, is_refusal
from tests.support.clients import wait_until
from tests.support.commands import build, read_report, run, serving

pytestmark = pytest.mark.xdist_group("streams")

SOURCE = """
import queue, threading
from aitune_triton import RefusedError

def load_model():
    return nn.Embedding.from_pretrained(torch.arange(1.0, 1001.0)[:, None] % 1000)

def run(model, start, count):
    made = queue.Queue()

    @torch.no_grad()
    def produce(token):
        for _ in range(count):
            made.put(token := model(token)[:, 0].long())
        made.put(None)

    threading.Thread(target=produce, args=(start,), name="producer").start()
    while (token := made.get()) is not None:
        yield token

def postprocess(model, token):
    if (token == 666).any() and len(token) == 3:
        raise RefusedError("input 'start' leads to 666")
    producers = sum(thread.name == "producer" for thread in threading.enumerate())
    ballast = ["x" * (150_000 if len(token) == 7 else 1)] * len(token)
    return {"token": token, "crowded": (token == 901) & (producers > 1), "ballast": ballast}

def sample_inputs():
    return [(torch.tensor([1]), 2), (torch.tensor([5, 7]), 4)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    build(folder, SOURCE).ok()
    return folder


@pytest.fixture(scope="module")
def served(folder):
    # At shutdown, Triton may wait its whole timeout for a stream that a client broke off.
    with serving(folder / "repo", "--", "--exit-timeout-secs=2") as served:
        (manifest,) = read_manifests(folder / "repo")
        served.entry = Entry(served.url, manifest.name, 1, manifest.interface, manifest.models)
        yield served


def stream(served, start, count):
    return served.entry.stream({"start": np.array(start), "count": np.array(count)})


def tokens(responses):
    return [response["token"].ravel().tolist() for response in responses]


def wait_for_other_streams_to_end(served):
    wait_until(lambda: not any(response["crowded"].any() for response in list(stream(served, [899], 50))), 60)


def test_each_value_is_a_response_and_comes_from_the_graph(served, folder):
    assert tokens(stream(served, [10, 20], 3)) == [[11, 21], [12, 22], [13, 23]]
    assert tokens(stream(served, [10], 0)) == []
    assert read_report(folder)["validation"]["executions"]["model__model"] > 0


def test_the_printed_calls_stream(served):
    for said in served.pasted():
        events = [json.loads(line.removeprefix("data: ")) for line in said.splitlines() if line]
        assert [event["token"] for event in events] == [[6, 8], [7, 9], [8, 10], [9, 11]]


def test_a_client_that_leaves_stops_its_work(served):
    endless = stream(served, [0], 10**9)
    assert tokens(itertools.islice(endless, 2)) == [[1], [2]]
    endless.close()
    wait_for_other_streams_to_end(served)


def test_a_client_that_stops_reading_costs_a_bounded_amount_of_memory(served):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", served.http_port)) as connection:
        connection.request("POST", "/v2/models/model/generate_stream", json.dumps({"start": [0] * 7, "count": 10**9}))
        stalled = connection.getresponse()
        wait_for_other_streams_to_end(served)
        held = stalled.read()
    assert b"responses unread" in held[-1000:]
    assert len(held) < 200 << 20


def test_a_stream_does_not_wait_for_another_to_end(served):
    endless = stream(served, [0], 10**9)
    assert tokens([next(endless)]) == [[1]]
    assert tokens(stream(served, [10], 2)) == [[11], [12]]
    assert tokens([next(endless)]) == [[2]]
    endless.close()


def test_an_error_ends_only_its_own_stream(served):
    responses = stream(served, [664, 0, 0], 5)
    assert tokens([next(responses)]) == [[665, 1, 1]]
    with pytest.raises(InferenceServerException, match="leads to 666") as refused:
        next(responses)
    with pytest.raises(InferenceServerException, match="IndexError") as crashed:
        next(stream(served, [5000], 1))
    assert (is_refusal(refused.value), is_refusal(crashed.value)) == (True, False)
    assert tokens(stream(served, [1], 1)) == [[2]]


def test_perf_and_the_client_handle_streams(served, folder):
    run("perf", folder / "repo", "--url", served.url, "--concurrency=2", "--max-time=1").ok()
    (load,) = read_report(folder)["performance"]
    assert min(load["throughput"], *load["stream"].values()) > 0
    run("package", folder / "repo", "--out", folder / "deploy").ok()
    said = subprocess.check_output([sys.executable, folder / "deploy" / "client.py", served.url], text=True)
    assert said.count("Answer(") == 2
