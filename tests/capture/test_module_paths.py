from torch import nn

from aitune_triton.runtime.values.discovery import find_modules


def test_a_module_is_named_through_a_method_only_if_nothing_else_holds_it():
    inner, hidden = nn.Linear(1, 1), nn.Linear(1, 1)
    wrapper = nn.Sequential(nn.Sequential(inner))
    wrapper.shortcut, wrapper.extra = inner.forward, hidden.forward
    found = {path: (each.module, each.parent) for path, each in find_modules(wrapper).items()}
    assert found["0.0"] == (inner, "0")
    assert found["extra.__self__"] == (hidden, "")
    assert len(found) == 4
