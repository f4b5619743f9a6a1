import numpy as np

from aitune_triton.runtime.worker.length_groups import LengthGroups


def request(length):
    return {"text": np.array([b"a" * length], object)}


def taught(fixed, rate):
    groups = LengthGroups(["text"])
    for length in [10, 400, 30, 200] * 5:
        groups.observe(request(length), fixed + rate * length)
    return groups


WAITING = [request(length) for length in (500, 5, 490, 6)]


def test_everything_merges_until_length_is_known_to_cost():
    assert LengthGroups(["text"]).split(WAITING) == [[0, 1, 2, 3]]
    assert taught(fixed=0.5, rate=-1e-4).split(WAITING) == [[0, 1, 2, 3]]


def test_short_texts_are_not_padded_to_long_ones():
    assert taught(fixed=0.005, rate=1e-4).split(WAITING) == [[1, 3], [2, 0]]


def test_a_high_cost_of_each_call_outweighs_the_padding():
    assert taught(fixed=1, rate=1e-4).split(WAITING) == [[1, 3, 2, 0]]
