"""Arguments that cannot be copied into a graph, which the module may or may not read."""

import contextlib
import threading

import pytest
import torch

from tests.support.modules import assert_graphs_answer, in_graphs, tuned


class Vocabulary:
    def __init__(self, size):
        self.size, self.lock = size, threading.Lock()

    def __len__(self):
        return self.size


class Layer(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x, extra=None):
        return self.use(self, x, extra)


def tune_with(use, extra, folder):
    module = Layer(use)
    steps = {"run": lambda model, x: model(x, extra)}
    return module, tuned(module, [torch.ones(2, 3)], folder, steps=steps, layout="glue")


def test_an_argument_that_is_only_told_by_its_class_does_not_matter(tmp_path):
    module, tuning = tune_with(lambda _, x, e: x * (3 if isinstance(e, Vocabulary) else 5), Vocabulary(7), tmp_path)
    assert_graphs_answer(module, tuning, [(torch.randn(4, 3), Vocabulary(9))])
    with in_graphs(module, tuning) as fallbacks:
        assert module(torch.ones(1, 3), threading.Lock()).tolist() == [[5, 5, 5]]
    assert len(fallbacks) == 1


def test_functions_are_told_apart(tmp_path):
    module, tuning = tune_with(lambda _, x, e: x * (3 if e is torch.relu else 5), torch.tanh, tmp_path)
    with in_graphs(module, tuning) as fallbacks:
        assert [module(torch.ones(1, 3), function)[0, 0] for function in (torch.tanh, torch.relu)] == [5, 3]
    assert len(fallbacks) == 1


def forgiving(_, x, extra):
    with contextlib.suppress(Exception):
        return x + extra.size * 0
    return x + 0


def keeping(module, x, extra):
    module.last = extra
    return x * 2


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda _, x, extra: x * extra.size, "reads its argument 'extra', a Vocabulary"),
        (lambda _, x, extra: x * 2 if extra else x, "reads its argument 'extra', a Vocabulary"),
        (forgiving, "reads its argument 'extra', a Vocabulary"),
        (keeping, "'last'|keeps its argument 'extra'"),
    ],
)
def test_an_argument_that_is_read_keeps_the_module_in_pytorch(use, words, tmp_path):
    _, tuning = tune_with(use, Vocabulary(7), tmp_path)
    assert any(choice in tuning.left_in_pytorch[""] for choice in words.split("|"))
