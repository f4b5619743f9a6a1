"""Lookahead answers a step only if that is the one which it has computed, whatever the loop does in between."""

import numpy as np
import pytest
import torch
import transformers

from aitune_triton.runtime.worker.tally import Metric
from benchmarks.sweep.tasks.tiny import tiny_model
from tests.support.in_process import tuned_worker

pytestmark = pytest.mark.xdist_group("lookahead")

PROMPT_TOKENS = 3
MEDDLING = {
    "nothing": lambda cache: None,
    "a write": lambda cache: cache.layers[0].values.mul_(3),
    "a write through NumPy": lambda cache: [np.negative(a := layer.values.numpy(), out=a) for layer in cache.layers],
    "another tensor": lambda cache: setattr(cache.layers[0], "values", cache.layers[0].values * 3),
    "a crop": lambda cache: cache.crop(-2),
}


def run(model, ids, meddling):
    """Gives the model a text token by token, as a loop does its own choices, and returns every step's logits."""
    cache, logits = transformers.DynamicCache(config=model.config), []
    for place, tokens in enumerate([ids[:PROMPT_TOKENS], *ids[PROMPT_TOKENS:, None]]):
        if place == 13:
            list(MEDDLING.values())[meddling](cache)
        positions = cache.get_seq_length() + torch.arange(len(tokens))[None]
        logits.append(model(tokens[None], position_ids=positions, cache=cache, logits_to_keep=1).logits)
    return torch.cat(logits, 1)[0]


def new_model():
    torch.manual_seed(0)
    return tiny_model(transformers.AutoModelForCausalLM, "llama")


def run_from_any_prompt(model, ids, meddling):
    return torch.cat([run(model, ids, meddling), _last_logits(model, ids)])


def _last_logits(model, ids):
    """A prompt of the request's own length, without which the build would take every prompt to be as short."""
    cache, positions = transformers.DynamicCache(config=model.config), torch.arange(len(ids))[None]
    return model(ids[None], position_ids=positions, cache=cache, logits_to_keep=1).logits[0]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    samples = [(3 + torch.arange(length) * 5, 0) for length in (6, 9)]
    folder = tmp_path_factory.mktemp("lookahead")
    with tuned_worker(new_model(), samples, run_from_any_prompt, folder, "onnxruntime") as worker:
        yield worker


def guesses_used(worker, text, meddling="nothing"):
    """Checks one request against PyTorch, and returns how many of its steps were answered from a guess."""
    number, before = list(MEDDLING).index(meddling), worker.counted(Metric.GUESSES, outcome="used")
    (answer,) = worker.ask({"ids": np.array(text), "meddling": np.array([number])})
    with torch.no_grad():
        expected = run_from_any_prompt(new_model(), torch.tensor(text), number)
    torch.testing.assert_close(torch.from_numpy(answer["output"]), expected, atol=1e-5, rtol=1e-4)
    assert worker.counted(Metric.MODULE_CALLS, route="pytorch") == 0
    return worker.counted(Metric.GUESSES, outcome="used") - before


def test_a_text_that_repeats_is_answered_from_guesses_until_it_takes_another_turn(worker):
    assert guesses_used(worker, [9, 4, 7, 5, 8, 6, 3, 11] * 3) == 11
    assert guesses_used(worker, [9, 4, 7, 5, 8, 6, 9, 4, 7, 5, 20, 6, 21]) == 1
    assert guesses_used(worker, list(range(40, 10, -1))) == 0


@pytest.mark.parametrize("meddling", list(MEDDLING)[1:])
def test_a_guess_is_dropped_when_the_loop_changes_the_cache(worker, meddling):
    assert guesses_used(worker, [9, 4, 7, 5, 8, 6, 3, 11] * 3, meddling) > 5
