"""Checks of `generate()` on a Llama with random weights."""

import copy
import functools

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import aitune_triton
from aitune_triton.backends.precisions import tolerance_for
from aitune_triton.runtime.values.dtypes import own_precision
from aitune_triton.runtime.worker.tally import Metric
from tests.gpu.timing import layers_on, print_speedup
from tests.support.fallbacks import logged_fallbacks
from tests.support.in_process import tuned_worker

VOCABULARY, NEW_TOKENS, CLIENTS = 1000, 12, 8


def llama(dtype, device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = LlamaConfig(num_hidden_layers=layers_on(device), max_position_embeddings=256, **sizes, **tokens)
    return LlamaForCausalLM(config).eval().to(device, getattr(torch, dtype))


def run(model, prompt):
    prompt = prompt.to(model.device)
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, do_sample=False)


def prompts(*lengths):
    return [torch.randint(1, VOCABULARY, (1, length)) for length in lengths]


def assert_greedy(eager, prompt, made):
    """Holds each new token to PyTorch's logits after the tokens before it. Only a near tie may go another way."""
    made = torch.as_tensor(made).to(eager.device)
    assert made.shape == (1, prompt.shape[1] + NEW_TOKENS), made.shape
    assert torch.equal(made[:, :-NEW_TOKENS].cpu(), prompt)
    with torch.no_grad():
        logits = eager(made[:, :-1]).logits[0, -NEW_TOKENS:].float()
    behind = logits.amax(1) - logits.gather(1, made[0, -NEW_TOKENS:, None])[:, 0]
    near = tolerance_for([own_precision(eager)]).rtol * logits.abs().max()
    assert behind.max() <= near, f"a token's logit is {behind.max():.3g} below the best, and a near tie is {near:.3g}"


def tuned(backend, dtype, device, folder):
    """Tunes it through the Python API, and generates from prompts of other lengths."""
    eager = llama(dtype, device)
    model = copy.deepcopy(eager)
    result = aitune_triton.tune(aitune_triton.wrap(model, [""]), prompts(5, 20), run, backends=backend)
    assert list(result.tuned) == [""], result
    with logged_fallbacks() as fallbacks:
        for prompt in prompts(7, 16):
            assert_greedy(eager, prompt, run(model, prompt))
        calls = (functools.partial(run, module, prompt) for module in (eager, model))
        print_speedup(f"{result.tuned['']}, {NEW_TOKENS} tokens", *calls, rounds=5)
    assert not fallbacks, fallbacks


def concurrent(backend, dtype, device, folder):
    """Tunes it as a build does, and has the scheduler answer unlike prompts together, and a bad one."""
    eager = llama(dtype, device)
    options = {"device": device, "precisions": (own_precision(eager),), "max_batch_size": CLIENTS}
    asked = prompts(*range(6, 6 + CLIENTS))
    requests = [{"prompt": prompt.numpy()} for prompt in asked]
    with tuned_worker(copy.deepcopy(eager), prompts(5, 20), run, folder, backend, **options) as worker:
        tuning = worker.tuning
        assert [module.path for module in tuning.modules] == [""], tuning.attempts
        assert not tuning.modules[0].why_not_joined, tuning.modules[0].why_not_joined
        for count in (1, CLIENTS):
            print_speedup(
                f"{tuning.modules[0].candidate}, {count} at once",
                lambda count=count: [run(eager, prompt).cpu() for prompt in asked[:count]],
                functools.partial(worker.ask, *requests[:count]),
                rounds=3,
            )
        assert not worker.warnings, worker.warnings
        refusal, *answers = worker.ask({"prompt": np.full((1, 9), VOCABULARY)}, *requests)
        assert isinstance(refusal, Exception), refusal
        for prompt, answer in zip(asked, answers, strict=True):
            assert isinstance(answer, dict), answer
            assert_greedy(eager, prompt, answer["output"])
        assert worker.counted(Metric.MERGED_CALLS) > 0, "no calls were batched"
