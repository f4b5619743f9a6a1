"""A decoder whose weights are in 8 bits keeps its batches, its prefix cache and its lookahead."""

import numpy as np
import torch
import transformers

from aitune_triton.runtime.worker.tally import Metric
from aitune_triton.tuning import module_tuner
from benchmarks.sweep.tasks.tiny import tiny_model
from tests.support.in_process import tuned_worker

STEPS = 4


def new_model():
    torch.manual_seed(0)
    return tiny_model(transformers.AutoModelForCausalLM, "llama")


def run(model, ids):
    """Returns the logits after a prompt and after each further token. Chosen tokens would differ at a near tie."""
    cache, logits = transformers.DynamicCache(config=model.config), []
    for tokens in [ids, *torch.arange(5, 5 + STEPS)[:, None]]:
        positions = cache.get_seq_length() + torch.arange(len(tokens))[None]
        logits.append(model(tokens[None], position_ids=positions, cache=cache, logits_to_keep=1).logits)
    return torch.cat(logits, 1)[0]


def test_int8_weights_are_served_and_nothing_is_calibrated(tmp_path, monkeypatch):
    monkeypatch.setattr(module_tuner, "rank", lambda costs: list(costs)[::-1])  # A tiny model is no faster in int8.
    samples = [3 + torch.arange(length) * 5 for length in (6, 9)]
    texts = [np.arange(length) % 50 + 3 for length in (100, 110, 7, 12)]
    with tuned_worker(new_model(), samples, run, tmp_path, "onnxruntime", precisions=("int8",)) as worker:
        answers = worker.ask(*({"ids": text} for text in texts))
        assert worker.counted(Metric.MODULE_CALLS, route="pytorch") == 0
        assert worker.counted(Metric.PROMPT_TOKENS, source="prefix_cache") == 96
        answers += worker.ask({"ids": (echo := np.array([5, 6, 7, 8] * 3))})
        assert worker.counted(Metric.GUESSES, outcome="used") > 0, "lookahead needs the cache in place"
    attempts = {attempt.candidate.removeprefix("onnxruntime "): attempt for attempt in worker.tuning.attempts}
    assert (attempts["int8 weights"].status, attempts["int8"].status) == ("chosen", "not run")
    assert "int8 weights is accurate enough" in attempts["int8"].reason
    assert worker.tuning.modules[0].why_not_joined == (), "a request's first axis is its length here, not its rows"
    for text, answer in zip([*texts, echo], answers, strict=True):
        with torch.no_grad():
            expected = run(new_model(), torch.tensor(text)).numpy()
        np.testing.assert_allclose(answer["output"], expected, atol=0.05 * np.abs(expected).max())
