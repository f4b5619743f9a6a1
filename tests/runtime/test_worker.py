"""One served glue, whose code uses its own environment, refuses, exits, dies and hangs."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from aitune_triton.server.entry import is_refusal
from tests.support.clients import connected, infer, texts
from tests.support.commands import build, read_report, run

pytestmark = pytest.mark.xdist_group("worker")

SOURCE = """
import os, sys, time
import numpy as np
from aitune_triton import RefusedError

def load_model(scale=1.0):
    return nn.Embedding.from_pretrained(torch.full((1, 1), scale + float(os.environ.get("EXTRA_SCALE", 0))))

def preprocess(model, word, times):
    print(*word)
    if "no" in word: raise RefusedError("input 'word' may not be «no»")
    if "bug" in word: raise KeyError("bug")
    if "exit" in word: sys.exit(3)
    if "die" in word: os._exit(4)
    if "hang" in word: time.sleep(1000)
    return {"ids": torch.zeros(len(word), dtype=torch.int64), "times": times}

def run(model, ids, times):
    return model(ids) * times

def postprocess(model, scale):
    facts = f"{np.__version__} {open(os.devnull).encoding.lower()}"
    return {"scale": scale, "facts": [facts] * len(scale)}

def sample_inputs():
    return [(["a"], 1.0), (["b", "cd"], 2.0)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    build(folder, SOURCE, "--backend=torch", "--no-perf", "--set=scale=3", "--time-limit=5", base=()).ok()
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with connected(folder / "repo") as client:
        yield client


def ask(client, word):
    try:
        return infer(client, {"word": texts(word), "times": np.ones((1, 1))})["scale"].item()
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


@pytest.mark.parametrize(("word", "words"), [("exit", "sys.exit(3)"), ("die", "status 4"), ("hang", "limit of 5 s")])
def test_code_that_exits_dies_or_hangs_fails_only_its_own_request(word, words, client):
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda row: ask(client, row), ["a", "b", word, "c", "d", "e"]))
    assert words in answers.pop(2)[1]
    assert [*answers, ask(client, "f")] == [3] * 6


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
