from types import SimpleNamespace

import pytest

from aitune_triton.perf.placement import Choices
from aitune_triton.records.options import Layout, TuneOptions
from aitune_triton.records.settings import ServingSettings


def choices_for(concurrency=(1, 8), **interface):
    interface = SimpleNamespace(**{"has_many_responses": False, "max_batch_size": 8} | interface)
    survey = SimpleNamespace(interface=interface, why_not_interleaved=None)
    tuning = SimpleNamespace(device="cpu", modules=(), files=(), layout=Layout.GLUE)
    return Choices(
        tuning,
        TuneOptions(concurrency=concurrency),
        SimpleNamespace(prefers_a_glue=None, may_run_in_glue=None),
        4,
        survey,
    )


def test_more_instances_share_the_cores():
    first_move = next(choices_for().moves(0.05))
    assert first_move(ServingSettings(Layout.GLUE, threads=4)) == ServingSettings(Layout.GLUE, instances=2, threads=2)


@pytest.mark.parametrize(
    ("given", "slots"),
    [({}, 16), ({"has_many_responses": True}, 64), ({"max_batch_size": 32}, 64), ({"concurrency": (1, 100)}, 200)],
)
def test_the_load_that_was_tuned_for_is_never_refused(given, slots):
    assert choices_for(**given).first().slots == slots
