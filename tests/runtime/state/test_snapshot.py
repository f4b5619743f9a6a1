"""Generated changes to a model, by requests that take turns, against eager PyTorch on a newly loaded one."""

import collections
import dataclasses
import itertools
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from aitune_triton.export.observation import Observation
from aitune_triton.export.trace import reads_of
from aitune_triton.runtime.state.frozen import FrozenState
from aitune_triton.runtime.state.snapshot import Snapshot
from aitune_triton.runtime.worker.isolation import Isolation

GAIN = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    level: float = 1.0


def offset(box=[0.0]):  # noqa: B006 (state in a default is one of the kinds)
    return box


class Net(torch.nn.Module):
    sharpness = 1.0

    def __init__(self):
        super().__init__()
        self.layer, self.activation = torch.nn.Linear(2, 2), torch.relu
        self.layer.load_state_dict({"weight": torch.eye(2), "bias": torch.ones(2)})
        self.register_buffer("low", torch.zeros(2))
        self.register_buffer("high", torch.ones(2))
        self.chosen, self.array, self.slotted = self.low, np.ones(2, "f"), Slotted()
        self.order, self.members, self.recent = collections.OrderedDict(a=1, b=2), {1}, collections.deque([1], 2)
        factor = 1.0
        self.scale = lambda x: x * factor

    def forward(self, x):
        x = self.scale(self.activation(self.layer(x))) * self.sharpness * GAIN * self.slotted.level
        x = x + self.chosen + self.high + torch.from_numpy(self.array) + offset()[0] + getattr(self, "extra", 0)
        return x + next(iter(self.order.values())) + sum(self.members) + self.recent[-1]


def set_gain(value):
    globals()["GAIN"] = value


CHANGES = [
    lambda net, n: setattr(net, "activation", [torch.tanh, torch.relu, torch.sigmoid][n % 3]),
    lambda net, n: setattr(net, "chosen", net.high),
    lambda net, n: setattr(net, "extra", n),
    lambda net, n: setattr(net, "layer", torch.nn.Identity()),
    lambda net, n: setattr(net, "scale", lambda x: x - n),
    lambda net, n: setattr(net.slotted, "level", n),
    lambda net, n: setattr(net.scale.__closure__[0], "cell_contents", n),
    lambda net, n: setattr(net.high, "data", torch.full((2,), float(n))),
    lambda net, n: setattr(Net, "sharpness", n),
    lambda net, n: net.high.add_(n),
    lambda net, n: net.high.numpy().fill(n),
    lambda net, n: [weight.data.mul_(n) for weight in net.parameters()],
    lambda net, n: net.array.fill(n),
    lambda net, n: net.order.move_to_end("ab"[n % 2]),
    lambda net, n: net.members.add(n),
    lambda net, n: net.recent.append(n),
    lambda net, n: net.layer.register_forward_hook(lambda module, args, result: result + n),
    lambda net, n: offset().insert(0, n),
    lambda net, n: set_gain(n),
]
X = torch.tensor([1.0, -3.0])
requests = st.lists(
    st.lists(st.tuples(st.sampled_from(range(len(CHANGES))), st.integers(2, 4)), min_size=1, max_size=4),
    min_size=1,
    max_size=3,
)


def newly_loaded():
    Net.sharpness, offset()[:] = 1.0, [0.0]
    set_gain(1.0)
    return Net()


@torch.no_grad()
def after(net, change):
    CHANGES[change[0]](net, change[1])
    return net(X).tolist()


def answers_alone(changes):
    net = newly_loaded()
    return [after(net, change) for change in changes]


@pytest.fixture(scope="module")
def reads():
    net, observation = newly_loaded(), Observation()
    with observation.watching_everything():
        net(X)
    return reads_of(net, observation)


@settings(max_examples=150)
@given(requests)
def test_each_request_sees_only_its_own_changes_and_a_graph_is_used_only_where_it_is_right(reads, requests):
    expected, net = list(map(answers_alone, requests)), newly_loaded()
    traced, guard = net(X).tolist(), FrozenState(net, reads)
    isolation = Isolation(Snapshot(net, {__name__: globals()}, in_full=()))
    tasks, answers = [object() for _ in requests], [[] for _ in requests]
    for step, (task, changes, own) in itertools.product(range(4), zip(tasks, requests, answers, strict=True)):
        if step < len(changes):
            assert isolation.switch_to(task)
            own.append(after(net, changes[step]))
            assert guard.has_changed() or own[-1] == traced
            assert step < len(changes) - 1 or isolation.leave()
    assert answers == expected
    assert (net(X).tolist(), guard.has_changed()) == (traced, False)


def test_changes_are_named_by_their_paths_and_can_be_undone_one_by_one():
    net = newly_loaded()
    snapshot = Snapshot(net, {__name__: globals()})
    net.extra, net.slotted.level, net.layer.training = 2, 3, False
    net.high.add_(1)
    set_gain(5)
    assert snapshot.changes().keys() == {"extra", "slotted.level", "layer.training", "high", f"{__name__}:GAIN"}
    snapshot.restore(["extra", "high"])
    assert snapshot.changes() == {"slotted.level": 3, "layer.training": False, f"{__name__}:GAIN": 5}


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(), lambda generator: generator.random()),
        (np.random.default_rng(), lambda generator: generator.random()),
        (torch.Generator(), lambda generator: torch.rand(1, generator=generator)),
    ],
)
def test_a_random_generator_of_the_model_is_put_back(generator, draw):
    snapshot, first = Snapshot(SimpleNamespace(generator=generator), {}), draw(generator)
    snapshot.restore()
    assert draw(generator) == first


@pytest.mark.parametrize("make", [lambda: iter([1]), ThreadPoolExecutor, threading.Event])
def test_what_requests_cannot_use_in_turns_is_named(make):
    assert Snapshot(SimpleNamespace(part=[make()]), {}).shared_resource == "part.0"


def test_a_closed_file_is_no_shared_resource():
    with open(__file__) as file:  # noqa: PTH123
        assert Snapshot(SimpleNamespace(file=file), {}).shared_resource == "file"
    assert Snapshot(SimpleNamespace(file=file), {}).shared_resource is None


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("def run(rows): return rows", None),
        ("def run(): return next(rows)", "model:rows"),
        ("def run(): return [next(globals()['rows']) for _ in 'ab']", "model:rows"),
        ("class Reader:\n def read(self): return next(rows)", "model:rows"),
        ("tables = [rows]\ndef run(): return next(tables[0])", "model:tables.0"),
    ],
)
def test_a_global_resource_is_shared_only_if_a_function_can_reach_it(code, path):
    namespace = {"__name__": "model", "rows": iter([1])}
    exec(code, namespace)
    assert Snapshot(None, {"model": namespace}).shared_resource == path


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_each_request_can_read_a_picture_that_was_opened_and_not_yet_read(suffix, tmp_path):
    Image.new("L", (2, 1), 7).save(tmp_path / f"mark.{suffix}")
    model = SimpleNamespace(mark=Image.open(tmp_path / f"mark.{suffix}"))
    snapshot = Snapshot(model, {})
    for _ in range(2):
        assert np.array(model.mark).tolist() == [[7, 7]]
        snapshot.restore()
    assert snapshot.shared_resource is None


class Accumulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))
        self.calls = 0

    def forward(self, x):
        self.total, self.calls = self.total + x, self.calls + 1
        return self.total + self.calls


def set_column(frame, number):
    frame["score"] = frame.get("score", 0) + number
    frame.loc[0, "price"] += number
    return frame.sum().sum()


def accumulate_gradient(layer, number):
    (layer.weight * number).sum().backward()
    return layer.weight.grad.item()


def grow(buffer, number):
    if not len(buffer):
        buffer.resize_(3).zero_()
    return buffer.add_(number).sum().item()


def append_within(table, number):
    table[7].append(number)
    return sum(table[7])


@pytest.mark.parametrize(
    ("make", "use"),
    [
        pytest.param(
            lambda: torch.jit.script(Accumulator()),
            lambda module, n: module(torch.tensor([float(n)])).item(),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"),
        ),
        (lambda: pd.DataFrame({"price": [1.0, 2.0]}), set_column),
        (lambda: torch.nn.Linear(1, 1), accumulate_gradient),
        (lambda: torch.empty(0), grow),
        (lambda: np.zeros(5000), lambda array, n: np.add(array, n, out=array).sum()),
        (lambda: {user: [] for user in range(5000)}, append_within),
    ],
    ids=["TorchScript", "a DataFrame", "a gradient", "a resized tensor", "a large array", "within a large dict"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_state_that_lies_outside_plain_attributes_is_each_requests_own(make, use):
    alone = {number: [use(part, number) for part in [make()] * 2] for number in (1, 10)}
    model = SimpleNamespace(part=make())
    in_a_build = Snapshot(model, {})
    use(model.part, 5)
    written = in_a_build.large_objects_among(in_a_build.changes())
    in_a_build.restore()
    isolation, answers = Isolation(Snapshot(model, {}, written)), {1: [], 10: []}
    for number in (1, 10, 1, 10):
        assert isolation.switch_to(number)
        answers[number].append(use(model.part, number))
    assert answers == alone


def test_odd_objects_cost_little_and_break_nothing():
    table = torch.zeros(500, 384)
    rows = dict(enumerate(table))
    odd = [weakref.proxy(Net()), torch.zeros(1).expand(3), torch.full((2,), torch.nan), torch.zeros(2).bfloat16()]
    snapshot = Snapshot(SimpleNamespace(rows=rows, odd=odd), {}, in_full=())
    rows[3].add_(1)
    copies = [cell.usual[1] for cell in snapshot.changed_cells()]
    assert [copy.untyped_storage().nbytes() for copy in copies] == [384 * 4]
    snapshot.restore()
    assert (table.any(), snapshot.changes(), snapshot.shared_resource) == (False, {}, None)
