from tests.support.operators import assert_at_widths


def test_a_negative_size_is_rounded_down():
    assert_at_widths(lambda x: x + (9 - x.shape[1]) // 2, (2, 7), range(2, 30))
