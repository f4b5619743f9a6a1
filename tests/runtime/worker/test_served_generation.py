"""One served `generate()`, whose requests differ in length, share state on the model, and set their own seeds."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from aitune_triton.runtime.specs import SERVING_FILE, Serving
from aitune_triton.runtime.values.storage import read_json
from tests.support.clients import counted, import_file, infer, texts, wait_until
from tests.support.commands import build, read_report, serving

pytestmark = pytest.mark.xdist_group("interleaving")

SOURCE = """
import os
from transformers import GPT2Config, GPT2LMHeadModel

WAYS = {"beams": {"num_beams": 3}, "sample": {"do_sample": True}, "crop": {"prompt_lookup_num_tokens": 3}}

class Style:
    shift = 0

def load_model():
    torch.manual_seed(0)
    sizes = dict(n_embd=16, n_layer=1, n_head=2, n_positions=1024, initializer_range=0.5)
    return {"gpt": GPT2LMHeadModel(GPT2Config(vocab_size=128, bos_token_id=0, eos_token_id=None, **sizes)).eval()}

def run(model, prompt, count):
    if "die" in prompt:
        os._exit(4)
    torch.manual_seed(count)
    Style.shift, model["length"] = count, len(prompt[0])
    width = max(map(len, prompt))
    ids = torch.tensor([list(line.encode().rjust(width, b"\\0")) for line in prompt])
    options = {"max_new_tokens": count, "pad_token_id": 0} | WAYS.get(prompt[0].partition(":")[0], {})
    made = model["gpt"].generate(ids, attention_mask=(ids > 0).long(), **options)
    facts = f"{Style.shift} {model['length']} {torch.randint(10**6, ()).item()}"
    return [f"{row[width:].tolist()} {facts}" for row in made]

def sample_inputs():
    return [(["abc"], 3), (["a longer one", "short"], 5)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interleaving")
    build(folder, SOURCE).ok()
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder / "repo") as served, triton.InferenceServerClient(served.url) as client:
        served.client = client
        yield served


@pytest.fixture(scope="module")
def eager(folder):
    source = import_file(folder / "model.py")
    return torch.no_grad()(functools.partial(source.run, source.load_model()))


def ask(served, prompt, count, **parameters):
    arrays = {"prompt": texts(prompt), "count": np.array([[count]])}
    try:
        return infer(served.client, arrays, parameters=parameters)["output"].item().decode()
    except InferenceServerException as error:
        return error.message()


def test_the_build_finds_the_mask_that_lets_caches_be_padded(folder):
    assert read_report(folder)["settings"]["interleaves"]
    graphs = read_json(folder / "repo" / "model" / "1" / SERVING_FILE, Serving).modules["gpt"]
    masks = [mask for graph in graphs if graph.joining for mask in graph.joining.masks]
    assert ("input.attention_mask", 1) in {(mask.name, mask.longer_by) for mask in masks}
    assert not any("batched" in note for note in read_report(folder)["notes"])


def test_requests_of_all_lengths_are_joined_and_do_not_see_each_other(served, eager):
    calls = [("many words " * (n % 4) + "xyz"[: 1 + n % 3] + "!", 10 + 3 * n) for n in range(16)]
    expected = [eager([prompt], count)[0] for prompt, count in calls]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda call: ask(served, *call), calls)) == expected
    wait_until(lambda: counted(served.metrics_url, 'aitune_merged_calls_total.*requests="[48]"') > 10)
    assert counted(served.metrics_url, 'aitune_module_calls_total.*route="pytorch"') == 0


def test_a_prompt_skips_the_start_that_it_shares_with_one_of_the_same_salt(served, eager):
    def tokens(source):
        return counted(served.metrics_url, f'aitune_prompt_tokens_total.*source="{source}"')

    start = "".join(map(str, range(200)))[:330]
    calls = [(f"{start} one", "a"), (f"{start} and another", "a"), (f"{start} one", "b"), (f"!{start[1:]} one", "a")]
    for prompt, salt in calls:
        assert ask(served, prompt, 9, cache_salt=salt) == eager([prompt], 9)[0]
    wait_until(lambda: tokens("graph") >= sum(len(prompt) for prompt, _ in calls) - 320)
    assert tokens("prefix_cache") == 320


def test_beams_sampling_cropping_and_padding_stay_right_after_a_long_prompt(served, eager):
    start = "".join(map(str, range(100)))
    prompts = [f"{way}: {start} {end}" for way in ("beams", "sample", "crop", "\0\0padded") for end in ("a", "bcd")]
    expected = [eager([prompt], 40)[0] for prompt in prompts]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: ask(served, prompt, 40), prompts)) == expected


def test_a_short_request_does_not_wait_for_a_long_one_and_a_cancelled_one_stops(served):
    is_answered = threading.Event()
    inputs = [
        triton.InferInput("prompt", [1, 1], "BYTES").set_data_from_numpy(texts("abc")),
        triton.InferInput("count", [1, 1], "INT64").set_data_from_numpy(np.array([[1000]])),
    ]
    calls_before = counted(served.metrics_url, "aitune_module_calls_total")
    long = served.client.async_infer("model", inputs, lambda result, error: is_answered.set())
    assert [ask(served, "abc", 2).split()[-3] for _ in range(3)] == ["2"] * 3
    assert not is_answered.is_set()
    long.cancel()
    ask(served, "abc", 300)
    wait_until(lambda: counted(served.metrics_url, "aitune_module_calls_total") > calls_before + 300)
    assert counted(served.metrics_url, "aitune_module_calls_total") < calls_before + 580


def test_a_request_that_ends_the_process_fails_alone(served):
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda call: ask(served, *call), [("abc", 200), ("die", 1), ("abc", 200)]))
    assert "status 4" in answers[1]
    assert answers[0] == answers[2] == ask(served, "abc", 200)
