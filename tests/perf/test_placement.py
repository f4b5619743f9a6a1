from types import SimpleNamespace

import pytest

from aitune_triton.perf.placement import Choices
from aitune_triton.records.options import Layout, TuneOptions
from aitune_triton.records.settings import ServingSettings


def choices_for(concurrency=(1, 8), layout=Layout.GLUE, asked=Layout.AUTO, why_only_in_glue=None, **interface):
    interface = SimpleNamespace(**{"has_many_responses": False, "max_batch_size": 8} | interface)
    survey = SimpleNamespace(interface=interface, why_not_interleaved=None)
    contract = SimpleNamespace(outcome=SimpleNamespace(rewritten_objects=()))
    graph = SimpleNamespace(
        contract=contract, files=[SimpleNamespace(backend="onnxruntime", why_only_in_glue=why_only_in_glue, needs=None)]
    )
    module = SimpleNamespace(path="encoder", graphs=[graph], runs_in_a_loop=False)
    tuning = SimpleNamespace(device="cpu", modules=[module], files=graph.files, layout=layout)
    target = SimpleNamespace(prefers_a_glue=lambda _: False, may_run_in_glue=lambda *_: True)
    return Choices(tuning, TuneOptions(concurrency=concurrency, layout=asked), target, 4, survey)


def test_a_proven_ensemble_is_the_default_and_a_glue_only_its_rival():
    choices = choices_for(layout=Layout.ENSEMBLE)
    assert (choices.first().layout, choices.first().in_process) == (Layout.ENSEMBLE, ())
    assert (choices.rival_layout.layout, choices.rival_layout.in_process) == (Layout.GLUE, ("encoder",))
    assert choices_for(layout=Layout.ENSEMBLE, asked=Layout.ENSEMBLE).rival_layout is None
    assert (choices_for().first().in_process, choices_for().rival_layout) == (("encoder",), None)


def test_a_graph_that_only_a_glue_may_run_never_goes_into_an_ensemble():
    choices = choices_for(layout=Layout.ENSEMBLE, why_only_in_glue="the native backend is wrong")
    other_placement, *_ = choices.moves(10)
    assert choices.first().layout == other_placement(choices.first()).layout == Layout.GLUE


def test_more_instances_share_the_cores():
    _, doubling, *_ = choices_for().moves(0.05)
    assert doubling(ServingSettings(Layout.GLUE, threads=4)) == ServingSettings(Layout.GLUE, instances=2, threads=2)


@pytest.mark.parametrize(
    ("given", "slots"),
    [({}, 16), ({"has_many_responses": True}, 64), ({"max_batch_size": 32}, 64), ({"concurrency": (1, 100)}, 200)],
)
def test_the_load_that_was_tuned_for_is_never_refused(given, slots):
    assert choices_for(**given).first().slots == slots
