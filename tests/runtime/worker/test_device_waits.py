"""Counts how often generation would wait for a GPU, and what it would copy. Our own code is told that it has one."""

import argparse
import collections
import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn

from aitune_triton.host.files import PACKAGE_FOLDER
from aitune_triton.runtime.graphs.finite import names_not_finite, read_flags
from aitune_triton.runtime.worker import scheduler
from aitune_triton.runtime.worker.batching import Batcher, inputs_of
from aitune_triton.runtime.worker.tally import Metric
from aitune_triton.tuning import proof
from tests.support.in_process import tuned_worker
from tests.support.program_backend import ProgramRunner, Programs

LAYERS, STEPS, CLIENTS = 3, 8, 4
READS = ("tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__", "__array__")


class Decoder(nn.Module):
    """Its cache is an object of a library, as that of Transformers is."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 4), nn.Linear(4, 20)

    def forward(self, ids, mask, cache):
        x = self.table(ids)
        for layer in range(LAYERS):
            keys = torch.cat([getattr(cache, f"keys{layer}"), x[:, None]], 2)
            setattr(cache, f"keys{layer}", keys)
            x = x + (keys[:, 0] * mask[..., None]).sum(1, keepdim=True).tanh()
        return self.head(x[:, -1])


def generate(model, prompt):
    keys = prompt[:, None, :, None].expand(-1, -1, -1, 4) / 20
    cache = argparse.Namespace(**{f"keys{layer}": keys * layer for layer in range(LAYERS)})
    tokens = prompt
    for _ in range(STEPS):
        mask = torch.cat([tokens != 0, torch.ones_like(tokens[:, :1], dtype=torch.bool)], 1).long()
        tokens = torch.cat([tokens, model(tokens[:, -1:], mask, cache).argmax(1, keepdim=True)], 1)
    return tokens


def is_ours(frame):
    return frame.f_code.co_filename.startswith((f"{PACKAGE_FOLDER}/runtime", f"{PACKAGE_FOLDER}/export"))


def simulate_a_gpu(patch):
    """Returns the counts of waits and of graph calls, and of the tensors of a cache that are read or copied."""
    counts, is_cpu = collections.Counter(), torch._C.TensorBase.is_cpu.__get__
    patch.setattr(torch.Tensor, "is_cpu", property(lambda t: not is_ours(sys._getframe(1)) and is_cpu(t)))

    def count(owner, name, what):
        plain = getattr(owner, name)

        def counted(*args, **kwargs):
            result, caller = plain(*args, **kwargs), sys._getframe(1)
            if is_ours(caller) and "/runtime/state/" not in caller.f_code.co_filename:
                counts.update(what(args[0], result))
            return result

        patch.setattr(owner, name, counted)

    for name in READS:
        count(torch.Tensor, name, lambda tensor, _: {"waits": 1, "cache on host": tensor.ndim == 4})
    for owner, name in ((torch, "cat"), (torch.Tensor, "clone"), (torch.Tensor, "new_zeros")):
        count(owner, name, lambda _, made: {"cache copies": made.ndim == 4})
    run = ProgramRunner.__call__
    patch.setattr(ProgramRunner, "__call__", lambda *given: counts.update(["graph calls"]) or run(*given))
    return counts


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    torch.manual_seed(0)
    model, samples = Decoder().eval(), [torch.randint(1, 20, (1, length)) for length in (3, 6)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "GATHER_SECONDS", 60)  # So that the load on this machine does not split batches.
        patch.setattr(proof, "run_in_child", lambda compile, job, seconds: compile(job))
        counts, folder = simulate_a_gpu(patch), tmp_path_factory.mktemp("waits")
        options = {"table": [Programs()], "max_batch_size": CLIENTS, "max_depth": 0}
        with tuned_worker(copy.deepcopy(model), samples, generate, folder, "programs", **options) as worker:
            yield model, worker, counts


def answers_to(worker, prompts):
    return worker.ask(*({"prompt": prompt.numpy()} for prompt in prompts))


pytestmark = pytest.mark.xdist_group("device waits")


@pytest.mark.parametrize("clients", [1, CLIENTS])
def test_a_step_waits_once_however_many_requests_share_it(served, clients):
    model, worker, counts = served
    prompts = [torch.randint(1, 20, (1, 3 + place)) for place in range(clients)]
    counts.clear()
    answers = answers_to(worker, prompts)
    seen = counts.copy()
    for prompt, answer in zip(prompts, answers, strict=True):
        np.testing.assert_array_equal(answer["output"], generate(model, prompt))
    assert worker.counted(Metric.MODULE_CALLS, route="pytorch") == 0
    # Each request also has its first cache checked, and its answer read.
    assert seen["waits"] == seen["graph calls"] + 2 * clients
    assert seen["cache on host"] == 0
    if clients == 1:
        assert (seen["graph calls"], seen["cache copies"]) == (STEPS, 0)
    else:
        assert seen["graph calls"] < clients * STEPS
        assert seen["cache copies"] <= 2 * clients * LAYERS  # Only when a request joins or leaves.


def test_a_bad_token_fails_only_its_own_request(served):
    model, worker, _ = served
    prompts = [torch.tensor([[1, 2, 3]]), torch.tensor([[4, 5, 6, 7]])]
    *answers, failure = answers_to(worker, [*prompts, torch.tensor([[1, 2, 20]])])
    assert isinstance(failure, IndexError)
    for prompt, answer in zip(prompts, answers, strict=True):
        np.testing.assert_array_equal(answer["output"], generate(model, prompt))


def test_what_fails_on_the_device_is_found(served):
    good, bad = torch.ones(2, 3).half() * 60_000, torch.tensor([1, torch.nan])
    assert read_flags([torch.tensor([True])], [good, bad, torch.empty(0)])
    assert names_not_finite({"good": good, "bad": bad, "part": bad[1:]}) == ["bad", "part"]
    assert not read_flags([torch.tensor([True]), torch.tensor([True, False])], [])
    good[0, 0] = torch.inf
    assert names_not_finite({"good": good}) == ["good"]


def test_a_row_that_a_mask_hides_is_not_padded(served):
    _, worker, _ = served
    (graph,) = worker.tuning.modules[0].graphs
    batcher = Batcher(lambda _: {}, graph.contract, inputs_of(graph.files), CLIENTS, graph.joining.lengths)

    def feed(length, visible):
        keys = {name: torch.zeros(1, 1, length, 4) for name in inputs_of(graph.files) if "keys" in name}
        return keys | {"input.ids": torch.ones(1, 1).long(), "input.mask": torch.full((1, length + 1), visible)}

    assert batcher.run([feed(3, 1), feed(5, 1)]) is not None
    assert batcher.run([feed(3, 0), feed(5, 1)]) is None
