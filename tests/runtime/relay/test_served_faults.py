"""One served glue, whose code uses its own environment, refuses, exits, dies and hangs."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from aitune_triton.server.entry import is_refusal
from aitune_triton.server.lifetime import running_server
from tests.support.clients import infer, texts
from tests.support.commands import build, read_report, run, without_validation

pytestmark = pytest.mark.xdist_group("worker")

SOURCE = """
import os, subprocess, sys, time
import numpy as np
from aitune_triton import RefusedError

if os.path.exists(os.environ.get("HANG_IF", "")):
    time.sleep(1000)

def load_model(scale=1.0):
    return nn.Embedding.from_pretrained(torch.full((1, 1), scale + float(os.environ.get("EXTRA_SCALE", 0))))

def preprocess(model, word, times):
    print(*word)
    with open(os.environ.get("WORDS_SEEN", os.devnull), "a") as seen: print(*word, file=seen)
    if "no" in word: raise RefusedError("input 'word' may not be «no»")
    if "bug" in word: raise KeyError("bug")
    if "exit" in word: sys.exit(3)
    if "die" in word: os._exit(4)
    if "hang" in word: time.sleep(1000)
    if "spawn" in word: subprocess.Popen(["sleep", "1000"])
    if "nap" in word: time.sleep(0.05)
    return {"ids": torch.zeros(len(word), dtype=torch.int64), "times": times}

def run(model, ids, times):
    while times == -1:
        model(ids)
    return model(ids) * times

def postprocess(model, scale):
    facts = f"{np.__version__} {open(os.devnull).encoding.lower()}"
    facts *= {66: 200_000, 666: 10_000_000}.get(scale[0].item(), 1)
    return {"scale": scale, "facts": [facts] * len(scale)}

def sample_inputs():
    return [(["a"], 1.0), (["b", "cd"], 2.0)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    build(folder, SOURCE, "--backend=torch", "--no-perf", "--set=scale=3", "--time-limit=3", base=()).ok()
    return folder


@pytest.fixture(scope="module")
def client(folder):
    environment = {"WORDS_SEEN": str(folder / "seen"), "HANG_IF": str(folder / "hang")}
    with (
        running_server(folder / "repo", environment=environment) as server,
        triton.InferenceServerClient(server.url) as client,
    ):
        client.server = server
        yield client


def processes(client, word):
    family = psutil.Process(client.server.process_id).children(recursive=True)
    return [member for member in family if member.status() != "zombie" and word in " ".join(member.cmdline())]


def ask(client, word, times=1.0):
    try:
        return infer(client, {"word": texts(word), "times": np.full((1, 1), times)}, client_timeout=120)["scale"].item()
    except InferenceServerException as error:
        return is_refusal(error), error.message()


def test_the_code_has_the_builds_numpy_and_utf_8(client):
    answer = infer(client, {"word": texts("café"), "times": np.ones((1, 1))})
    assert answer["facts"].item().decode() == f"{np.__version__} utf-8"


def test_the_report_records_how_the_model_was_loaded(folder):
    report = read_report(folder)
    assert report["load_arguments"] == {"scale": "3"}
    assert any("EXTRA_SCALE" in note and "froze" in note for note in report["notes"])


def test_only_a_refusal_is_the_clients_fault(client):
    assert ask(client, "no") == (True, "input 'word' may not be «no»")
    assert ask(client, "bug") == (False, "KeyError: 'bug'")


@pytest.mark.parametrize(("word", "words"), [("exit", "sys.exit(3)"), ("die", "status 4"), ("hang", "limit of 3 s")])
def test_code_that_exits_dies_or_hangs_fails_only_its_own_request(word, words, client, folder):
    assert ask(client, "spawn") == 3
    (child,) = processes(client, "sleep 1000")[-1:]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda row: ask(client, row), ["a", "b", word, "c", "d", "e"]))
    assert words in answers.pop(2)[1]
    assert [*answers, ask(client, "f")] == [3] * 6
    assert (folder / "seen").read_text().split().count(word) == 1, "what caused the loss is not run again"
    assert (child.is_running() and child.status() != "zombie") == (word == "exit"), "children end with their worker"


def test_a_runaway_request_is_stopped_without_a_new_worker_and_holds_up_no_other(client):
    worker = processes(client, "worker.worker")
    with ThreadPoolExecutor(1) as pool:
        runaway = pool.submit(ask, client, "a", -1.0)
        time.sleep(0.3)
        assert [ask(client, "b"), runaway.done()] == [3, False]
        assert "time limit of 3 s" in runaway.result()[1]
    assert processes(client, "worker.worker") == worker


def test_past_its_bound_the_model_refuses_at_once_and_is_soon_as_before(client):
    with ThreadPoolExecutor(120) as pool:
        answers = list(pool.map(lambda _: ask(client, "nap"), range(120)))
    assert 16 <= answers.count(3) < 100
    assert all(answer == 3 or "the model is overloaded" in answer[1] for answer in answers)
    assert ask(client, "a") == 3


def test_too_much_text_is_refused_before_the_code_sees_it(client):
    with pytest.raises(InferenceServerException, match=r"'word'.* 8 MiB"):
        infer(client, {"word": texts(*["a" * 100_000] * 100), "times": np.ones((100, 1))})


def test_a_response_that_does_not_fit_into_shared_memory_fails_alone(client):
    (relay,) = processes(client, "triton_python_backend_stub")
    usual = relay.rlimit(psutil.RLIMIT_FSIZE)
    relay.rlimit(psutil.RLIMIT_FSIZE, (64 << 20, usual[1]))  # To the process, that is a small /dev/shm.
    try:
        assert "could not be handed to Triton" in ask(client, "a", 222.0)[1]
    finally:
        relay.rlimit(psutil.RLIMIT_FSIZE, usual)
    assert ask(client, "a") == 3
    assert ask(client, "a", 22.0) == 66


def test_a_value_of_the_request_is_sent_once(client):
    row_by_row, along_axis_1 = texts("a", "b"), texts("a", "b").T
    answers = [
        infer(client, {"word": row_by_row, "times": np.full((2, 1), 0.5)}),
        infer(client, {"word": along_axis_1, "times": np.full((1, 1), 0.5)}),
        infer(client, {"word": row_by_row}, parameters={"times": "0.5"}),
    ]
    assert [answer["scale"].tolist() for answer in answers] == [[[1.5], [1.5]]] * 3
    with pytest.raises(InferenceServerException, match="'times' is missing"):
        infer(client, {"word": row_by_row})
    with pytest.raises(InferenceServerException, match="'word' has 1025 rows; the limits are 1 to 1024"):
        infer(client, {"word": texts(*"a" * 1025).T, "times": np.ones((1, 1))})


def test_verify_takes_the_users_own_requests(folder, client, tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps({"data": [{"word": ["x", "y"], "times": [7]}]}))
    outcome = run("verify", folder / "repo", "--requests", tmp_path / "mine.json", "--url", client.server.url).ok()
    assert "3 served requests agree" in outcome.out


def test_a_new_worker_has_the_weights_of_the_running_version_and_not_those_of_a_rebuild(folder, client):
    flags = ["--backend=torch", "--no-perf", "--set=scale=5"]
    build(folder, SOURCE, *flags, base=(), prepare=[without_validation]).ok()
    assert "status 4" in ask(client, "die")[1]
    assert ask(client, "a") == 3


def test_a_load_that_hangs_fails_the_requests_that_wait_for_it(folder, client):
    """It is the last to use that server."""
    (folder / "hang").touch()
    ask(client, "die")
    assert "did not load again" in ask(client, "a")[1]
    (folder / "hang").unlink()
