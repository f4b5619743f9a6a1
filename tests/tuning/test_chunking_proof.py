"""Which prompts are cut into chunks, and so may use the prefix cache."""

import argparse
import collections

import pytest
import torch
from torch import nn

from aitune_triton import RefusedError
from aitune_triton.backends.target import choose_target
from aitune_triton.export.inspected_inputs import inspected_inputs
from aitune_triton.records.options import TuneOptions
from aitune_triton.runtime.graphs.chunks import ChunkRunner
from aitune_triton.runtime.worker.cache_budget import CacheBudget
from aitune_triton.runtime.worker.prefix_cache import PrefixCache, block_keys
from aitune_triton.runtime.worker.prompts import Prompts, _Pace, _Prompt
from aitune_triton.runtime.worker.tally import Tally
from aitune_triton.runtime.worker.turns import Turns
from aitune_triton.tuning.replay import open_routes
from tests.support.modules import ONNX, tuned


class Decoder(nn.Module):
    """From a length of `stretches_from` on, its positions depend on the whole length, as with dynamic NTK."""

    def __init__(self, stretches_from):
        super().__init__()
        self.table, self.stretches_from = nn.Embedding(9, 2), stretches_from

    def forward(self, ids, cache):
        length = ids.shape[1] + sum(keys.shape[1] for keys in cache.keys)
        positions = torch.arange(length - ids.shape[1], length)
        stretch = torch.full((1,), length).clamp(min=self.stretches_from) / self.stretches_from
        cache.keys = (torch.cat([*cache.keys, self.table(ids) + (positions / stretch).sin()[:, None]], 1),)
        return cache.keys[0].mean(1)


def tuned_decoder(stretches_from, folder):
    def run(model, ids):
        return model(ids[None], argparse.Namespace(keys=()))[0]  # Any class of a library will do for a cache.

    samples = [torch.arange(length) for length in (3, 8)]  # Ids that count up are not to be taken for positions.
    (module,) = tuned(Decoder(stretches_from), samples, folder, steps={"run": run}, layout="glue").modules
    return module


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    """Those for chunks and for a whole prompt."""
    module = tuned_decoder(700, tmp_path_factory.mktemp("decoder"))
    chunking, routes = module.graphs[0].chunking, open_routes(module, choose_target(TuneOptions(device="cpu"), ONNX))
    return ChunkRunner(chunking, routes[0], routes[chunking.graph]), routes[0][1]


def test_prompts_are_cut_only_up_to_the_length_where_positions_change_and_refused_past_the_memory(runners):
    (chunks, whole), uncut = runners, []
    assert (chunks.chunking.most, chunks.chunking.position_bytes) == (512, 8)

    def run_whole(feed, _):
        uncut.append(feed["input.ids"].shape[1])
        return whole(feed)

    prompts = Prompts(Turns(None, None, 60), CacheBudget(8000, 0), Tally())
    run = prompts.make_runner(chunks, run_whole, None)
    for length in (9, 65, 129, 500, 900):
        feed = {"input.ids": torch.randint(9, (1, length))}
        torch.testing.assert_close(run(feed), whole(feed))
    assert uncut == [9, 900]
    with pytest.raises(RefusedError, match="has 1001 tokens, and the memory for caches holds 1000"):
        run({"input.ids": torch.randint(9, (1, 1001))})


def test_prompts_that_come_together_take_turns_at_their_common_start(runners, monkeypatch):
    monkeypatch.setattr(_Pace, "observe", lambda *_: None)
    (chunks, whole), prefixes, counts = runners, PrefixCache(1 << 20), collections.Counter()
    start = torch.randint(9, (1, 480))
    feeds = [{"input.ids": torch.cat([start, torch.full((1, 9), end)], 1)} for end in (1, 2)]
    prompts = [
        _Prompt(
            chunks,
            prefixes,
            block_keys("", {}, feed),
            _Pace(lambda: True),
            lambda source, n: counts.update({source: n}),
        )
        for feed in feeds
    ]
    outputs = [None, None]
    for place in (0, 1, 0, 1, 0):
        outputs[place] = prompts[place].advance(feeds[place])
    torch.testing.assert_close(outputs, list(map(whole, feeds)))
    assert counts == {"graph": 480 + 9 + 9, "prefix_cache": 480}


def test_a_prompt_that_is_alone_goes_on_in_longer_chunks():
    assert [_Pace(lambda: True).end_of_chunk(start, 1000, 1) for start in (0, 128)] == [128, 256]
    assert [_Pace(lambda: False).end_of_chunk(start, 1000, 1) for start in (0, 128)] == [128, 384]


def test_a_change_of_positions_past_the_longest_prompt_that_is_tried_is_seen_in_the_trace(tmp_path):
    assert tuned_decoder(6000, tmp_path).graphs[0].chunking.most == 4096


def test_the_report_says_why_prompts_run_whole(tmp_path):
    first = tuned_decoder(1, tmp_path).graphs[0]
    assert first.chunking is None
    assert "its outputs differ when it is given a prompt in chunks" in first.notes[-1]


def test_code_that_treats_one_token_apart_is_seen_in_the_trace():
    class Reader(nn.Module):
        def forward(self, ids, positions, table):
            with torch.autocast("cpu", enabled=False):
                return table[ids] * (ids != 7)[:, None] + (positions + 2)[:, None].float()

    graph = torch.export.export(Reader(), (torch.arange(3), torch.arange(3), torch.ones(9, 2))).graph
    assert inspected_inputs(graph, {node: node.name for node in graph.find_nodes(op="placeholder")}) == {"ids"}
