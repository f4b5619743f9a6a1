"""Which calls of a loop are joined with those of other requests."""

import pytest
import torch
from torch import nn

from aitune_triton.backends.target import choose_target
from aitune_triton.records.options import TuneOptions
from aitune_triton.runtime.graphs.guard import graph_inputs
from aitune_triton.runtime.worker.interleaving.joining import Joiner, with_masks
from aitune_triton.tuning.replay import open_file
from tests.support.modules import ONNX, tuned


class Step(nn.Module):
    """Adds one entry to a cache, and returns the sum of those that count."""

    def __init__(self, reads_the_length):
        super().__init__()
        self.layer, self.reads_the_length = nn.Linear(2, 2), reads_the_length

    def forward(self, cache, mask=None):
        cache = torch.cat([cache, self.layer(cache[:, -1:])], 1)
        total = (cache if mask is None else cache * mask[..., None]).sum(1)
        return cache, total + cache.shape[1] * self.reads_the_length


def loop(model, start, steps):
    cache = start.reshape(1, -1, 2)
    for _ in range(steps):
        cache, total = model(cache)
    return total[0]


def tuned_loop(reads_the_length, folder):
    samples = [(torch.randn(4), 3), (torch.randn(4), 6)]
    (module,) = tuned(Step(reads_the_length), samples, folder, steps={"run": loop}, layout="glue").modules
    return module


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    return tuned_loop(False, tmp_path_factory.mktemp("padded"))


def test_a_cache_is_padded_through_a_mask_that_no_request_gives_and_is_not_copied_again(padded):
    plain, joining = padded.graphs[0], padded.graphs[0].joining
    assert [(mask.name, mask.longer_by) for mask in joining.masks] == [("input.mask", 1)]
    assert padded.why_not_joined == ()
    target, twin, joined = choose_target(TuneOptions(device="cpu"), ONNX), padded.graphs[joining.graph], []
    alone, together = (open_file(graph.files[0], target) for graph in (plain, twin))

    def watched(feed):
        joined.append((feed, together(feed)))
        return joined[-1][1]

    joiner = Joiner(watched, twin.contract, ["input.cache", "input.mask"], 8, joining.lengths)
    caches = [torch.randn(1, length, 2) for length in (2, 5, 3)]
    for _ in range(2):
        feeds = [graph_inputs(plain.contract, [cache], []) for cache in caches]
        outputs = joiner.run([with_masks(feed, joining.masks) for feed in feeds])
        torch.testing.assert_close(outputs, list(map(alone, feeds)))
        caches = [output["output.0"] for output in outputs]
    assert joined[1][0]["input.cache"] is joined[0][1]["output.0"]


def test_where_padding_changes_the_answer_only_equal_sizes_join(tmp_path):
    module = tuned_loop(True, tmp_path)
    assert module.graphs[0].joining.lengths == ()
    assert "padding axis 1 of 'cache'" in module.why_not_joined[0]
