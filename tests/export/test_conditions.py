import pytest
import torch

from aitune_triton.export.conditions import Condition, assumed_conditions, satisfies
from aitune_triton.export.exporter_settings import exporting


class Windowed(torch.nn.Module):
    def forward(self, x, y):
        return x + y if x.shape[0] < 12 else x


def test_a_trace_gives_its_branches_and_its_broadcasts():
    with exporting(Windowed()):
        axes = [{0: torch.export.Dim.AUTO}] * 2
        program = torch.export.export(Windowed(), (torch.ones(5), torch.ones(5)), dynamic_shapes=axes)
    inputs = program.graph.find_nodes(op="placeholder")
    conditions = assumed_conditions({(place, 0): node.meta["val"].shape[0] for place, node in enumerate(inputs)})
    texts = [condition.text for condition in conditions]
    pairs = [(11, 11), (12, 12), (4, 5)]
    assert [satisfies([[x], [y]], texts) for x, y in pairs] == [True, False, False]
    assert any(condition.place.startswith("test_conditions.py") for condition in conditions)


@pytest.mark.parametrize(
    ("text", "about_layout", "seen", "taken"),
    [
        ("shape[0][0] >= 2", True, 1, True),
        ("shape[0][0] >= 2", False, 1, False),
        ("shape[0][0] < 256", True, 256, True),
        ("shape[0][0] < 256", True, 300, False),
    ],
)
def test_only_a_lone_size_is_lifted_and_only_from_a_condition_about_layout(text, about_layout, seen, taken):
    relaxed = Condition(text, about_layout=about_layout).relaxed([[[seen]]])
    assert satisfies([[seen]], [relaxed]) == taken
    assert not satisfies([[257 if "256" in text else 0]], [relaxed])
