import collections
import threading
from types import SimpleNamespace

import pytest
import torch

from aitune_triton.runtime.pipeline import Pipeline
from aitune_triton.runtime.worker.interleaving.shared_state import SharedState


def state_of(**parts):
    model = SimpleNamespace(**parts)
    return model, SharedState(Pipeline(model, {"run": lambda model: None}), [])


def test_each_requests_changes_are_taken_out_and_put_back():
    model, state = state_of(steps=[1], seen=set(), table=collections.OrderedDict(a=1), layer=torch.nn.Linear(1, 1))

    def facts():
        return list(model.steps), set(model.seen), dict(model.table), model.layer.training, hasattr(model, "new")

    usual = facts()
    model.steps[0], model.new = 2, True
    model.seen.add("x")
    del model.table["a"]
    model.layer.eval()
    own, changes = facts(), state.take_changes()
    assert (facts(), state.take_changes()) == (usual, [])
    state.apply(changes)
    assert facts() == own == ([2], {"x"}, {}, False, True)


def test_a_write_into_a_shared_tensor_is_noticed():
    model, state = state_of(scale=torch.ones(1))
    assert state.written_in_place() is None
    model.scale.mul_(2)
    assert "'model.scale'" in state.written_in_place()


@pytest.mark.parametrize(("part", "words"), [(threading.Lock(), "a lock"), (torch.Generator(), "a generator")])
def test_what_cannot_be_swapped_is_an_obstacle(part, words):
    assert f"'model.part' is {words}" in state_of(part=part)[1].obstacle
