"""Checks of networks that run once a request, through the Python API."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import torch

import aitune_triton
from aitune_triton.runtime.graphs.gpu_settings import working_on
from aitune_triton.runtime.graphs.index_guard import guarding_probes
from tests.gpu.timing import layers_on, print_speedup
from tests.support import networks
from tests.support.fallbacks import logged_fallbacks


def placed(network, device):
    module, calls = network()
    return module.to(device), [tuple(tensor.to(device) for tensor in call) for call in calls]


def inspection_and_recording(device, folder):
    module, calls = placed(networks.transformer, device)
    (root,) = aitune_triton.inspect(module, calls).get_modules()
    assert root.total_execution_time > 0
    aitune_triton.wrap(module, [root])(*calls[0])
    (sample,) = aitune_triton.RecordingModule.of(module).samples()
    torch.testing.assert_close(tuple(sample.values()), calls[0])


def bad_index(device, folder):
    """On a GPU, a kernel that got one would make every later call fail."""
    table = torch.nn.Embedding(4, 2).to(device)
    with guarding_probes(), ThreadPoolExecutor(1) as pool:
        error = pool.submit(table, torch.tensor([4], device=device)).exception()
    assert isinstance(error, IndexError), error
    assert torch.equal(table(torch.tensor([3], device=device))[0], table.weight[3])


def padded_tokens(rows, length, device):
    mask = torch.ones(rows, length, dtype=torch.int64, device=device)
    mask[-1, length // 2 :] = 0
    return {"input_ids": torch.randint(1000, (rows, length), device=device), "attention_mask": mask}


def bert(backend, device, folder):
    """Tunes it, saves that, and loads it into a copy, which must answer other sizes as PyTorch does."""
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    eager = BertModel(BertConfig(vocab_size=1000, num_hidden_layers=layers_on(device), **sizes)).eval().to(device)
    model, loaded = copy.deepcopy(eager), copy.deepcopy(eager)
    samples = [padded_tokens(rows, length, device) for rows, length in ((1, 8), (2, 32), (8, 128))]
    result = aitune_triton.tune(aitune_triton.wrap(model, [""]), samples, backends=backend, precisions="fp32")
    assert list(result.tuned) == [""], result
    result.save(folder)
    loaded(**samples[0])  # The first call of a model of Transformers sets up its hooks.
    assert aitune_triton.load(loaded, folder) == result.tuned
    with torch.no_grad(), working_on(device), logged_fallbacks() as fallbacks:
        for rows, length in ((1, 18), (8, 100)):
            tokens = padded_tokens(rows, length, device)
            for tuned in (model, loaded):
                torch.testing.assert_close(tuned(**tokens).to_tuple(), eager(**tokens).to_tuple(), rtol=1e-3, atol=1e-4)
            calls = (functools.partial(module, **tokens) for module in (eager, model))
            print_speedup(f"{result.tuned['']}, {rows} x {length} tokens", *calls, rounds=15)
    assert not fallbacks, fallbacks


def cnn(backend, precisions, device, folder):
    module, calls = placed(networks.cnn, device)
    wrapped = aitune_triton.wrap(module, [""])
    result = aitune_triton.tune(wrapped, calls, backends=backend, precisions=precisions)
    right = {attempt.candidate for attempt in result.attempts if attempt.status in ("passed", "chosen")}
    assert right >= {f"{backend} {precision}" for precision in precisions}, result
    assert module(*calls[0]).device == calls[0][0].device
