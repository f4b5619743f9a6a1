import itertools

import pytest

from aitune_triton.checks.speed import Ratio, in_rounds


@pytest.mark.parametrize(
    ("rounds", "is_a_gain"),
    [((1.3, 1.25, 1.35), True), ((5.0, 5.0), False), ((1.02, 1.02, 1.02), False), ((0.7, 1.3, 2.1), False)],
    ids=["clear", "too few rounds", "too small", "within the noise"],
)
def test_a_gain_is_worthwhile_and_beyond_the_noise(rounds, is_a_gain):
    assert Ratio(rounds).is_a_gain() == is_a_gain


def test_a_machine_that_slows_down_leaves_the_ratio_alone():
    ratio = Ratio.of([200, 100, 40], [100, 50, 20])
    assert (ratio.median, ratio.range) == (2, (2, 2))


def test_rounds_alternate_after_a_warm_up():
    ticks = itertools.count()
    *_, readings = itertools.islice(in_rounds({"ours": ticks.__next__, "theirs": ticks.__next__}), 3)
    assert readings == {"ours": [2, 5, 6], "theirs": [3, 4, 7]}
