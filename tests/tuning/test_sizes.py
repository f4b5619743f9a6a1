from aitune_triton.export.conditions import satisfies
from aitune_triton.tuning.sizes import conditions_with_gaps, equal_axes, families, varying_axes

# Two caches, a mask that is one longer, and the caches' length as a number.
SEEN = [((rows, n), (rows, n), (rows, n + 1), (n,)) for rows, n in ((1, 4), (2, 9), (8, 20))]
ROWS, LENGTH = families(varying_axes(SEEN), SEEN)


def reach(condition):
    return LENGTH.reach(lambda sizes: satisfies(sizes, [condition]), SEEN[0])


def test_only_axes_that_were_always_equal_are_tied():
    assert equal_axes(varying_axes(SEEN), SEEN) == {(1, 0): (0, 0), (2, 0): (0, 0), (1, 1): (0, 1), (3, 0): (0, 1)}


def test_a_family_keeps_its_offsets():
    assert (ROWS.low, ROWS.high, LENGTH.low, LENGTH.high) == (1, 8, 4, 20)
    assert LENGTH.at(100, SEEN[0]) == [[1, 100], [1, 100], [1, 101], [100]]


def test_the_reach_ends_where_a_condition_first_fails():
    assert reach("shape[2][1] == shape[0][1] + 1") == (1, None)
    assert reach("3 <= shape[2][1] <= 777") == (2, 776)
    assert reach("shape[0][1] % 32 != 0") == (1, 31)


def test_a_gap_is_a_size_that_fails_between_the_calls():
    conditions = ["shape[0][1] != 12", "shape[0][1] < 50", "shape[0][0] * shape[2][1] != 21"]
    assert conditions_with_gaps(conditions, [ROWS, LENGTH], SEEN[0]) == [conditions[0], conditions[2]]
