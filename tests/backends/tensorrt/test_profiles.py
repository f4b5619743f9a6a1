from hypothesis import given
from hypothesis import strategies as st

from aitune_triton.backends.tensorrt.profiles import choose_profiles


def shapes(rows, length):
    return {"cache": (rows, 4, length), "mask": (rows, length + 1)}


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(1, 2000)), min_size=1, max_size=8))
def test_each_call_fits_one_profile(sizes):
    profiles = choose_profiles([(shapes(*size), 1) for size in sizes])

    def fits(call, profile):
        axes = [axis for name in call for axis in zip(profile.least[name], call[name], profile.most[name], strict=True)]
        return all(low <= size <= high for low, size, high in axes)

    assert all(fits(profile.usual, profile) for profile in profiles)
    assert all(sum(fits(shapes(*size), profile) for profile in profiles) == 1 for size in sizes)


def test_the_optimum_is_the_commonest_shape():
    (profile,) = choose_profiles([(shapes(1, 5), 0), (shapes(2, 9), 7), (shapes(8, 20), 1)])
    assert profile == (shapes(1, 5), shapes(2, 9), shapes(8, 20))
