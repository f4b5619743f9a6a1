"""A module that requests switch between a few states, or that installs hooks in itself."""

import pytest
import torch
from torch import nn

from tests.support.clients import import_file
from tests.support.modules import assert_graphs_answer, in_graphs, tuned


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(3, 3)
        self.adapters = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("law", "medicine", "unseen")})
        self.active, self.scale, self.caller = ["law"], 1.0, ""

    def forward(self, x):
        return self.base(x) + sum(self.adapters[name](x) for name in self.active) * self.scale


def tune_with(module, attribute, values, folder):
    def run(model, x, choice):
        setattr(model, attribute, values[choice])
        return model(x)

    samples = [(torch.randn(2, 3), choice) for choice in values]
    return tuned(module, samples, folder, steps={"run": run})


def test_each_adapter_of_the_samples_has_its_own_graph(tmp_path):
    module = Adapted()
    tuning = tune_with(module, "active", {"a": ["medicine"], "b": ["law"]}, tmp_path)
    assert [(part.path, len(part.graphs)) for part in tuning.modules] == [("", 2)]
    x = torch.randn(5, 3)
    with in_graphs(module, tuning) as fallbacks:
        for name, fallen in (("law", 0), ("medicine", 0), ("law", 0), ("unseen", 1)):
            module.active = [name]
            torch.testing.assert_close(module(x), module.base(x) + module.adapters[name](x))
            assert len(fallbacks) == fallen


def test_a_setting_that_the_code_does_not_read_needs_no_second_graph(tmp_path):
    module = Adapted()
    tuning = tune_with(module, "caller", {"a": "first", "b": "second"}, tmp_path)
    assert [(part.path, len(part.graphs)) for part in tuning.modules] == [("", 1)]
    module.caller = "third"
    assert_graphs_answer(module, tuning, [(torch.randn(4, 3),)])


def test_a_number_may_take_any_value_so_the_children_are_tuned(tmp_path):
    tuning = tune_with(Adapted(), "scale", {"a": 0.5, "b": 2.0}, tmp_path)
    assert "'scale' changes as it is used" in tuning.left_in_pytorch[""]
    assert {part.path for part in tuning.modules} == {"base", "adapters.law"}


LIBRARY = """
import contextvars, torch

collector = contextvars.ContextVar("collector")

def collect(module, args, result):
    collector.get().append(result)

class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))

    def forward(self, x, every_layer):
        if every_layer and not getattr(self, "has_hooks", False):
            for layer in self.layers:
                layer.register_forward_hook(collect)
            self.has_hooks = True
        collector.set(states := [])
        last = self.layers(x)
        return sum(states) if every_layer else last
"""


@pytest.mark.parametrize("flags", [(False, True), (True, False)])
def test_hooks_that_a_library_installs_on_demand_are_traced_with_the_module(flags, tmp_path):
    (library := tmp_path / "site-packages" / "stacks.py").parent.mkdir()
    library.write_text(LIBRARY)
    module = import_file(library).Stack()
    tuning = tuned(module, [(torch.randn(2, 3), flag) for flag in flags], tmp_path)
    assert [part.path for part in tuning.modules] == [""]
    x = torch.randn(4, 3)
    first = module.layers[0](x)
    with in_graphs(module, tuning) as fallbacks:
        torch.testing.assert_close(module(x, True), first + module.layers[1](first))
        torch.testing.assert_close(module(x, False), module.layers[1](first))
    assert fallbacks == []
