"""The example with `start_sequence`, made small: a module that keeps state on itself, around a GRU."""

import json
import queue
import subprocess
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from aitune_triton.runtime.specs import SERVING_FILE, Adapter, Serving
from aitune_triton.runtime.values.storage import read_json
from aitune_triton.server.lifetime import running_server
from tests.support.clients import counted, import_file, infer, wait_until
from tests.support.commands import ROOT, build, keep_graphs_in_the_glue, read_report, run, serving, without_validation

pytestmark = pytest.mark.xdist_group("sequences")

EXAMPLE = ROOT / "examples" / "voice_activity"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    build(folder, EXAMPLE / "model.py", "--name=voice", "--set=width=8", prepare=[keep_graphs_in_the_glue]).ok()
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder / "repo") as served, triton.InferenceServerClient(served.url) as client:
        served.client = client
        yield served


@torch.no_grad()
def in_pytorch(chunks):
    model = import_file(EXAMPLE / "model.py").load_model(8)
    return [model(torch.from_numpy(chunk))["speech"].item() for chunk in chunks]


def send(served, name, chunk, **flags):
    return infer(served.client, {"sound": chunk}, "voice", sequence_id=name, **flags)["speech"].item()


def test_the_module_is_one_graph_that_takes_its_state_and_was_proven_on_a_long_sequence(folder):
    serving = read_json(folder / "repo" / "voice" / "1" / SERVING_FILE, Serving)
    assert serving.adapters == {"": Adapter(("hidden", "overlap"), {"state.hidden": 1})}
    assert read_report(folder)["left_in_pytorch"] == {}
    assert "sequence_batching" in (folder / "repo" / "voice" / "config.pbtxt").read_text()


def test_sequences_in_flight_together_are_batched_and_answered_as_by_a_new_model(served):
    sounds = np.random.default_rng(0).normal(size=(12, 25, 1, 640)).astype("f")

    def stream(number):
        name, chunks = f"caller {number}" if number % 2 else number + 1, sounds[number]
        return [send(served, name, c, sequence_start=n == 0, sequence_end=n == 24) for n, c in enumerate(chunks)]

    with ThreadPoolExecutor(12) as pool:
        np.testing.assert_allclose(list(pool.map(stream, range(12))), list(map(in_pytorch, sounds)), atol=1e-5)
    wait_until(lambda: counted(served.metrics_url, 'aitune_sequences_total.*event="ended"') == 12, 20)
    assert counted(served.metrics_url, "aitune_merged_calls_total") > 0
    assert counted(served.metrics_url, 'aitune_module_calls_total.*route="pytorch"') == 0


def test_the_printed_calls_the_client_verify_and_perf_send_sequences(served, folder, tmp_path):
    assert all("speech" in said for said in served.pasted())
    sound = np.random.default_rng(0).integers(-9000, 9000, 1280, dtype="<i2")
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(sound.tobytes())
    said = subprocess.check_output([sys.executable, EXAMPLE / "client.py", tmp_path / "a.wav", served.url], text=True)
    expected = in_pytorch((sound / 2**15).astype("f").reshape(2, 1, 640))
    assert [float(line.split()[-1]) for line in said.splitlines()] == pytest.approx(expected, abs=1e-4)
    (tmp_path / "mine.json").write_text(json.dumps({"data": [[{"sound": [0.5] * 640}] * 3]}))
    run("verify", folder / "repo", "--url", served.url, "--requests", tmp_path / "mine.json").ok()
    run("perf", folder / "repo", "--url", served.url, "--concurrency=2", "--max-time=1").ok()
    assert read_report(folder)["performance"][0]["concurrency"] == 2


def test_after_a_lost_worker_a_sequence_has_to_start_again(served):
    chunk = np.ones((1, 640), "f")
    first = send(served, 99, chunk, sequence_start=True)
    time.sleep(1)  # The worker reports its counts a few times a second.
    family = psutil.Process(served.process.pid).children(recursive=True)
    next(member for member in family if "aitune_triton.runtime.worker.worker" in member.cmdline()).kill()
    with pytest.raises(InferenceServerException, match="start it again"):
        send(served, 99, chunk)
    assert send(served, 99, chunk, sequence_start=True, sequence_end=True) == first
    wait_until(lambda: counted(served.metrics_url, 'aitune_sequences_total.*event="lost"') > 0, 20)


COUNTING = """
import time

def load_model():
    return nn.Identity()

def start_sequence(model):
    model.count = 0

def run(model, size):
    model.count += 1
    time.sleep(0.5 * (size.item() > 1000))  # So that the next request is queued meanwhile.
    return torch.full((1, size.item()), model.count)

def sample_inputs():
    return [[torch.tensor([[1]]), torch.tensor([[2]])]]
"""


def test_a_request_queued_behind_an_answer_that_could_not_be_delivered_is_told_to_start_again(tmp_path):
    build(tmp_path, COUNTING, "--backend=torch", "--no-perf", base=(), prepare=[without_validation]).ok()
    outcomes = queue.SimpleQueue()
    with running_server(tmp_path / "repo") as server, triton.InferenceServerClient(server.url) as client:
        family = psutil.Process(server.process_id).children(recursive=True)
        relay = next(member for member in family if "triton_python_backend_stub" in member.cmdline()[0])
        relay.rlimit(psutil.RLIMIT_FSIZE, (16 << 20, 16 << 20))  # To the process, that is a small /dev/shm.
        client.start_stream(lambda result, error: outcomes.put(error or result.as_numpy("output").item()))
        for number, size in enumerate((1, 4 << 20, 1)):
            given = triton.InferInput("size", [1, 1], "INT64").set_data_from_numpy(np.array([[size]]))
            client.async_stream_infer("model", [given], sequence_id=1, sequence_start=number == 0)
        first, undelivered, queued = (outcomes.get(timeout=60) for _ in range(3))
    assert first == 1
    assert "could not be handed to Triton" in undelivered.message()
    assert "start it again" in queued.message()
