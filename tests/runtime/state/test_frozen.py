"""A graph is used only while all that its trace read is as it was."""

import dataclasses
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from aitune_triton.export.observation import Observation
from aitune_triton.export.trace import reads_of
from aitune_triton.runtime.state.cells import count_writes_through_data
from aitune_triton.runtime.state.frozen import FrozenState, ReadState

GAIN, CALLS, HERE = 1.0, 0, sys.modules[__name__]
LOCAL = threading.local()
ADDS, SUBTRACTS = lambda x: x + 1, lambda x: x - 1


@dataclasses.dataclass(slots=True)
class Slotted:
    level: float = 1.0


class Defaults:
    shift = 0.0


class Net(torch.nn.Module):
    sharpness = 1.0

    def __init__(self):
        super().__init__()
        self.large, self.scale = torch.nn.Linear(100, 100), torch.nn.Parameter(torch.ones(1))
        self.config = types.SimpleNamespace(inner={"heat": [1.0], "in a tuple": ([],)}, slotted=Slotted(), unread=0)
        self.table, closed_over = np.ones(2, "f"), 1.0
        self.function = lambda x: x * closed_over
        self.activation, self.shift, self.pattern = torch.relu, ADDS, re.compile("a")
        self.register_buffer("low", torch.zeros(1))
        self.register_buffer("high", torch.ones(1))
        self.chosen = self.low

    def forward(self, x):
        x = self.function(self.large(x)) * self.config.inner["heat"][0] * self.config.slotted.level * self.scale
        x = self.shift(self.activation(x)) + self.chosen + self.low + self.high + self.pattern.groups
        x = x * getattr(LOCAL, "volume", 1)
        return x * GAIN * self.sharpness * getattr(self, "optional", 1) * self.table[0] + Defaults.shift


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def reads(net):
    observation = Observation()
    with observation.watching_everything():
        net(torch.ones(100))
    observation.environment.add("A_SWITCH")
    return reads_of(net, observation)


CHANGES = {
    "a nested container": lambda net, patch: patch.setitem(net.config.inner, "heat", [2.0]),
    "a slot": lambda net, patch: patch.setattr(net.config.slotted, "level", 2.0),
    "a global": lambda _, patch: patch.setattr(HERE, "GAIN", 2.0),
    "a class attribute": lambda _, patch: patch.setattr(Net, "sharpness", 2.0),
    "another class's attribute": lambda _, patch: patch.setattr(Defaults, "shift", 2.0),
    "a new attribute": lambda net, patch: patch.setattr(net, "optional", 2, raising=False),
    "a closure": lambda net, patch: patch.setattr(net.function.__closure__[0], "cell_contents", 2.0),
    "a weight's data": lambda net, patch: patch.setattr(net.scale, "data", torch.zeros(1)),
    "a child": lambda net, patch: patch.setitem(net._modules, "large", torch.nn.Linear(100, 100)),
    "a built-in function": lambda net, patch: patch.setattr(net, "activation", torch.tanh),
    "a lambda of the same line": lambda net, patch: patch.setattr(net, "shift", SUBTRACTS),
    "an alias of another buffer": lambda net, patch: patch.setattr(net, "chosen", net.high),
    "the environment": lambda _, patch: patch.setenv("A_SWITCH", "on"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed_and_so_is_its_undoing(change, net, reads):
    state = FrozenState(net, reads)
    with pytest.MonkeyPatch.context() as patch:
        assert not state.has_changed()
        change(net, patch)
        assert state.has_changed()
        assert FrozenState(net, reads).has_changed(), "a server may start in another state than the trace's"
    assert not state.has_changed()


@pytest.mark.parametrize(
    "write",
    [
        lambda net: net.scale.data.fill_(2),
        lambda net: net.table.fill(2),
        lambda net: net.large.weight.data[57, 3].zero_(),
        lambda net: net.large.register_forward_hook(print),
        lambda net: net.large.register_forward_pre_hook(print, with_kwargs=True),
        lambda net: net.config.inner["in a tuple"][0].append(1),
    ],
)
def test_a_write_in_place_is_noticed(write, net, reads, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "data", torch.Tensor.data)
    count_writes_through_data()
    state = FrozenState(net, reads)
    write(net)
    assert state.has_changed()


def test_a_write_by_code_that_python_has_specialised_is_noticed(net, reads):
    def write(config, value):
        config.level = value

    class Plain:
        def __init__(self):
            self.level = 1.0

    net.config.slotted = Plain()
    state = FrozenState(net, dataclasses.replace(reads, digest=ReadState(net, reads.names, reads.homes).digest))
    for _ in range(1000):
        write(net.config.slotted, 1.0)
    assert not state.has_changed()
    write(net.config.slotted, 2.0)
    assert state.has_changed()


def test_what_no_digest_describes_has_changed_once_it_is_another_object(net, reads, monkeypatch):
    state = FrozenState(net, reads)
    monkeypatch.setattr(net, "pattern", re.compile("(a)"))
    assert state.has_changed()
    monkeypatch.undo()
    assert not state.has_changed()


def test_a_threads_own_variable_counts_for_that_thread_alone(net, reads):
    def has_changed_at(volume):
        LOCAL.volume = volume
        return state.has_changed()

    state = FrozenState(net, reads)
    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(state.has_changed).result()
        assert thread.submit(has_changed_at, 2).result()
        assert not state.has_changed()


def test_what_the_code_does_not_read_may_change(net, reads, monkeypatch):
    state = FrozenState(net, reads)
    net.config.unread, net.config.slotted.level = 5, float("1")
    monkeypatch.setattr(HERE, "CALLS", 1)
    assert not state.has_changed()
