"""TensorRT's optimisation profiles, from recorded shapes."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..base import Shapes

_WIDE_RATIO, _LEAST_EDGE, _MAX_PROFILES = 4, 32, 3


class Profile(NamedTuple):
    """A range of input shapes, and the one within it to be fastest for."""

    least: Shapes
    usual: Shapes
    most: Shapes


def choose_profiles(calls: Sequence[tuple[Shapes, int]]) -> list[Profile]:
    """Returns one profile, or several that share out the widest axis with no overlap, so that the choice is clear."""
    series = {
        (name, axis): [shapes[name][axis] for shapes, _ in calls]
        for name, shape in calls[0][0].items()
        for axis in range(len(shape))
    }
    widest = max((key for key in series if key[1]), key=lambda key: max(series[key]) / min(series[key]), default=None)
    pivot = series[widest] if widest else [1] * len(calls)
    edges = [max(pivot)]
    while len(edges) < _MAX_PROFILES and edges[0] // _WIDE_RATIO >= max(_LEAST_EDGE, 2 * min(pivot)):
        edges.insert(0, edges[0] // _WIDE_RATIO)
    profiles = []
    for below, high in itertools.pairwise([min(pivot) - 1, *edges]):
        weights: collections.Counter[int] = collections.Counter()
        for index, (shapes, weight) in enumerate(calls):
            first_alike = next(i for i, (other, _) in enumerate(calls) if other == shapes)
            weights[first_alike] += (weight + 1) * (below < pivot[index] <= high)
        commonest = weights.most_common(1)[0][0]
        profile = Profile({}, {}, {})
        for (name, _), sizes in series.items():
            offsets = {size - pivot_size for size, pivot_size in zip(sizes, pivot, strict=True)}
            # A mask is as long as its tokens, or a cache one shorter.
            moves_with_pivot = len(offsets) == 1
            least, most = (
                (below + 1 + min(offsets), high + min(offsets)) if moves_with_pivot else (min(sizes), max(sizes))
            )
            for shapes, size in zip(profile, (least, min(max(sizes[commonest], least), most), most), strict=True):
                shapes[name] = (*shapes.get(name, ()), size)
        profiles.append(profile)
    return profiles
