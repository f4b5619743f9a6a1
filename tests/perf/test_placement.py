from types import SimpleNamespace

import pytest

from aitune_triton.perf.placement import Choices
from aitune_triton.records.options import Layout, TuneOptions
from aitune_triton.records.settings import ServingSettings


@pytest.mark.parametrize(("gain_under_load", "most_merged"), [(1.0, 1), (1.6, 0)])
def test_more_instances_stop_merging_where_it_gained_nothing(gain_under_load, most_merged):
    survey = SimpleNamespace(interface=SimpleNamespace(merges=True, streams=False), why_not_interleaved=None)
    choices = Choices(SimpleNamespace(device="cpu", modules=()), TuneOptions(concurrency=(1, 8)), None, 4, survey)
    first_move = next(choices.moves(0.05, gain_under_load))
    expected = ServingSettings(Layout.GLUE, instances=2, threads=2, most_merged=most_merged)
    assert first_move(ServingSettings(Layout.GLUE, threads=4)) == expected
