"""Which calls of a loop are joined with those of other requests."""

import time

import pytest
import torch
from torch import nn

from aitune_triton.backends.target import choose_target
from aitune_triton.records.options import TuneOptions
from aitune_triton.runtime.graphs.guard import graph_inputs
from aitune_triton.runtime.worker.batching import Batcher, with_masks
from aitune_triton.tuning import padding_proof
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


def test_a_cache_is_padded_through_a_mask_that_no_request_gives(padded):
    plain, joining = padded.graphs[0], padded.graphs[0].joining
    assert [(mask.name, mask.longer_by) for mask in joining.masks] == [("input.mask", 1)]
    assert padded.why_not_joined == ()
    target, twin, joined = choose_target(TuneOptions(device="cpu"), ONNX), padded.graphs[joining.graph], []
    alone, together = (open_file(graph.files[0], target) for graph in (plain, twin))

    def watched(feed):
        joined.append((feed, together(feed)))
        return joined[-1][1]

    joiner = Batcher(watched, twin.contract, ["input.cache", "input.mask"], 8, joining.lengths)
    caches = [torch.randn(1, length, 2) for length in (2, 5, 3)]
    for _ in range(2):
        feeds = [graph_inputs(plain.contract, [cache], []) for cache in caches]
        outputs = joiner.run([with_masks(feed, joining.masks) for feed in feeds])
        torch.testing.assert_close(outputs, list(map(alone, feeds)))
        caches = [output["output.0"] for output in outputs]
    assert all(cache.is_contiguous() for cache in caches), "the user's own code may call `view` on it"


@pytest.mark.parametrize(("allowed_bytes", "most"), [(8 * 8192, 8192), (8 * 5000, 4096), (8, 2048)])
def test_a_cache_is_padded_up_to_the_length_of_a_long_conversation_if_that_fits(allowed_bytes, most, monkeypatch):
    def run(feed):
        return {"sum": (feed["cache"] * feed["mask"][:, None, :, None]).sum(2)}

    def agree(expected, actual):
        return torch.allclose(expected["sum"], actual["sum"])

    monkeypatch.setattr(padding_proof, "_MAX_CACHE_BYTES", allowed_bytes)
    feeds = [{"cache": torch.full((1, 1, length, 2), 2.0), "mask": torch.ones(1, length).long()} for length in (3, 5)]
    axes = [("cache", 2), ("mask", 1)]
    proof = padding_proof.PaddingProof(run, lambda _: True, agree, ["cache", "mask"], axes, feeds)
    assert proof.length(at_end=False, longest=20).most == most


def test_calls_run_one_by_one_while_each_row_has_taken_too_long_to_gain_from_a_batch(padded):
    joining = padded.graphs[0].joining
    contract, names = padded.graphs[joining.graph].contract, ["input.cache", "input.mask"]
    batcher = Batcher(None, contract, names, 8, joining.lengths, most_row_seconds=100)
    feeds, chosen = [with_masks({"input.cache": torch.zeros(1, 3, 2)}, joining.masks)] * 2, []
    for seconds in (300, 150, 900):
        batcher.observe(feeds, time.monotonic() - seconds, is_in_a_lane=False)
        chosen.append(batcher.choose(feeds)[0])
    assert chosen == [[0], [0, 1], [0, 1]]


def test_where_padding_changes_the_answer_only_equal_sizes_join(tmp_path):
    module = tuned_loop(True, tmp_path)
    assert module.graphs[0].joining.lengths == ()
    assert "padding axis 1 of 'cache'" in module.why_not_joined[0]


class Encoder(nn.Module):
    def __init__(self, looks_at_all_rows):
        super().__init__()
        self.embed, self.looks_at_all_rows = nn.Embedding(9, 2), looks_at_all_rows

    def forward(self, ids, mask, gain):
        hidden = self.embed(ids) * mask[..., None] * gain
        return torch.where(hidden.max() > 1e9, 0, hidden) if self.looks_at_all_rows else hidden


def tuned_encoder(looks_at_all_rows, folder):
    samples = [
        (torch.randint(9, shape), torch.ones(shape, dtype=torch.int64), shape[1] / 2) for shape in ((1, 3), (2, 7))
    ]
    (module,) = tuned(Encoder(looks_at_all_rows), samples, folder, layout="glue").modules
    return module


def test_a_module_that_runs_once_is_padded_and_each_caller_gets_a_contiguous_tensor(tmp_path):
    (graph,) = tuned_encoder(False, tmp_path).graphs
    run = open_file(graph.files[0], choose_target(TuneOptions(device="cpu"), ONNX))
    batcher = Batcher(run, graph.contract, ["input.ids", "input.mask"], 8, graph.joining.lengths, graph.joining.numbers)
    inputs = [[torch.randint(9, shape), torch.ones(shape, dtype=torch.int64)] for shape in ((2, 3), (1, 6))]
    feeds = [graph_inputs(graph.contract, tensors, [2.0]) for tensors in inputs]
    assert batcher.key(feeds[0]) != batcher.key(graph_inputs(graph.contract, inputs[0], [3.0]))
    assert batcher.key(feeds[0]) == batcher.key(feeds[1])
    outputs = batcher.run(feeds)
    torch.testing.assert_close(outputs, list(map(run, feeds)))
    assert outputs[0]["output.0"].view(-1, 2).shape == (6, 2)
    feeds[0]["input.mask"][0] = 0
    assert batcher.key(feeds[0]) != batcher.key(feeds[1]), "a row that is all hidden is not padded"


def test_a_reduction_over_rows_that_no_probe_sets_off_rules_out_batching(tmp_path):
    module = tuned_encoder(True, tmp_path)
    assert (module.graphs[0].joining, module.why_not_joined) == (None, ("it takes one max over all rows",))


class Unheeding(nn.Module):
    """Takes an argument that it never reads, as DistilBERT takes token types."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 2)

    def forward(self, types, ids, mask):
        return (self.table(ids) * mask[..., None]).sum(1)


def row_by_row(model, ids):
    return torch.cat([model(torch.zeros_like(row), row, torch.ones_like(row)) for row in ids.split(1)])


def test_an_argument_that_the_graph_never_reads_does_not_keep_calls_apart(tmp_path):
    model, samples = Unheeding(), [torch.randint(2, 9, (rows, length)) for rows, length in ((1, 3), (2, 6))]
    (module,) = tuned(model, samples, tmp_path, steps={"run": row_by_row}, layout="glue").modules
    assert module.why_not_joined == ()
    plain = module.graphs[0]
    graph, target = module.graphs[plain.joining.graph], choose_target(TuneOptions(device="cpu"), ONNX)
    runner = open_file(graph.files[0], target)
    batcher = Batcher(runner, graph.contract, ["input.ids", "input.mask"], 8, plain.joining.lengths)
    calls = [[ids * 0, ids, ids * 0 + 1] for ids in (samples[0], samples[1][:1])]
    outputs = batcher.run([graph_inputs(plain.contract, call, []) for call in calls])
    torch.testing.assert_close([own["output.0"] for own in outputs], [model(*call) for call in calls])
