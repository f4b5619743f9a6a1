"""What the prefix cache takes for the same start, and what it holds."""

import torch

from aitune_triton.runtime.worker.prefix_cache import BLOCK_POSITIONS, PrefixCache, block_keys

IDS = torch.arange(3 * BLOCK_POSITIONS + 5)[None]
BLOCK_BYTES = 8 * BLOCK_POSITIONS


def keys_of(ids=IDS, context="graph", picture=0.0):
    return block_keys(context, {"picture": torch.tensor(picture)}, {"ids": ids, "mask": torch.ones_like(ids)})


def test_a_key_covers_all_inputs_up_to_the_end_of_its_block():
    changed = IDS.clone()
    changed[0, BLOCK_POSITIONS] = 0
    assert [mine == other for mine, other in zip(keys_of(), keys_of(changed), strict=True)] == [True, False, False]
    assert keys_of(IDS[:, :-6]) == keys_of()[:2]
    for others in (keys_of(context="another"), keys_of(picture=1.0), keys_of(torch.cat([IDS, IDS]))):
        assert not set(others) & set(keys_of())


def test_it_keeps_copies_and_drops_the_end_of_the_oldest_prompt_first():
    prefixes, cache = PrefixCache(4 * BLOCK_BYTES), IDS.clone()
    prefixes.keep(keys_of(), {"keys": cache}, axis=1)
    cache.zero_()
    prefixes.keep(keys_of(IDS + 1), {"keys": cache}, axis=1)
    assert (len(prefixes.find(keys_of(IDS + 1))), prefixes.held_bytes) == (3, 4 * BLOCK_BYTES)
    (block,) = prefixes.find(keys_of())
    assert torch.equal(block["keys",], IDS[None, :, :BLOCK_POSITIONS])


def test_of_a_prompt_that_is_too_long_it_keeps_the_start():
    prefixes = PrefixCache(2 * BLOCK_BYTES)
    prefixes.keep(keys_of(), {"keys": IDS}, axis=1)
    assert len(prefixes.find(keys_of())) == 2
