import pytest

from aitune_triton.runtime.worker.batch_costs import BatchCosts

SHORT_AND_LONG = [(1, 10), (1, 25), (1, 11), (1, 24)]


def groups(costs, shapes, max_rows=8):
    return sorted(map(sorted, costs.cheapest_groups(shapes, max_rows)))


def learnt(fixed, rate):
    costs = BatchCosts()
    for size in range(10, 200, 10):
        costs.observe(size, fixed + rate * size)
    return costs


def test_calls_run_together_until_padding_is_known_to_cost_time():
    assert groups(BatchCosts(), SHORT_AND_LONG) == [[0, 1, 2, 3]]
    assert groups(learnt(fixed=1, rate=0.001), SHORT_AND_LONG) == [[0, 1, 2, 3]]
    assert groups(learnt(fixed=0.015, rate=0.001), SHORT_AND_LONG) == [[0, 2], [1, 3]]


def test_rows_and_padding_are_bounded():
    assert sorted(map(len, groups(BatchCosts(), [(3, 5)] * 3))) == [1, 2]
    assert groups(BatchCosts(), [(1, 10_000), *[(1, 5)] * 7]) == [[0], [1, 2, 3, 4, 5, 6, 7]]


def test_calls_of_one_width_run_together_whatever_a_call_costs():
    assert groups(learnt(fixed=0, rate=1), [(1, 20), (4, 20), (3, 20)]) == [[0, 1, 2]]


def test_a_calls_time_is_predicted_once_it_is_learnt():
    assert BatchCosts().predicted_seconds(50) is None
    assert learnt(fixed=0.02, rate=0.001).predicted_seconds(50) == pytest.approx(0.07)
