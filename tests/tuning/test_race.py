import pytest

from aitune_triton.tuning.race import _is_over, rank

PYTORCH = [1.4] * 5


@pytest.mark.parametrize(
    ("graph", "seconds", "is_over"),
    [([1] * 5, 5, True), ([1.39] * 5, 5, True), ([1, 1, 2, 1, 2], 5, False), ([1, 1, 2, 1, 2], 100, True)],
    ids=["a clear win", "a tie", "a gain in noise", "out of time"],
)
def test_a_race_goes_on_while_noise_hides_a_gain(graph, seconds, is_over):
    assert _is_over({"torch": PYTORCH, "graph": graph}, seconds) == is_over


def test_only_a_clear_win_passes_an_earlier_candidate():
    assert rank({"torch": PYTORCH, "noisy": [1, 1, 2, 1, 2], "clear": [1.2] * 5}) == ["clear", "torch", "noisy"]
