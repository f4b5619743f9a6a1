"""Works out how the sizes of a module's calls vary, and which of them a set of conditions lets through."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..export.conditions import Axis, axes_in
from ..runtime.graphs.guard import Sizes, compile_condition

FARTHEST = 1 << 20
"""No search for a limit goes past this size."""
_MAX_COMBINATIONS = 4096


def size_ranges(seen: Sequence[Sizes]) -> tuple[tuple[tuple[Any, Any], ...], ...]:
    by_tensor = zip(*seen, strict=True)
    return tuple(tuple((min(sizes), max(sizes)) for sizes in zip(*shapes, strict=True)) for shapes in by_tensor)


def varying_axes(seen: Sequence[Sizes]) -> list[Axis]:
    ranges = size_ranges(seen)
    return [(place, axis) for place, axes in enumerate(ranges) for axis, (low, high) in enumerate(axes) if low < high]


def equal_axes(axes: Sequence[Axis], seen: Sequence[Sizes]) -> dict[Axis, Axis]:
    """Maps each axis that always equalled an earlier one to the first such."""
    firsts: dict[tuple[Any, ...], Axis] = {}
    first_of = {axis: firsts.setdefault(_series(axis, seen), axis) for axis in axes}
    return {axis: first for axis, first in first_of.items() if axis != first}


def _series(axis: Axis, seen: Sequence[Sizes]) -> tuple[Any, ...]:
    return tuple(sizes[axis[0]][axis[1]] for sizes in seen)


@dataclass(frozen=True)
class Family:
    """Axes that move together, as a mask does with a cache that is one shorter."""

    offsets: Mapping[Axis, int]
    """From the first of them."""
    low: int
    high: int
    """The least and greatest size of the first, among the calls."""

    @property
    def leader(self) -> Axis:
        return next(iter(self.offsets))

    def at(self, size: int, base: Sizes) -> Sizes:
        sizes = [list(shape) for shape in base]
        for (place, axis), offset in self.offsets.items():
            sizes[place][axis] = size + offset
        return sizes

    def reach(self, takes: Callable[[Sizes], bool], base: Sizes) -> tuple[int, int | None]:
        """Returns how far below and above the calls' sizes a graph goes without a break.

        None means no limit in sight.
        """
        lowest = self.low
        while lowest > 1 and self.low - lowest < _MAX_COMBINATIONS and takes(self.at(lowest - 1, base)):
            lowest -= 1
        doubled = (self.high << n for n in itertools.count(1))
        tried = [*range(self.high + 1, self.high + 65), *itertools.takewhile(lambda n: 0 < n <= FARTHEST, doubled)]
        refused = next((size for size in sorted(tried) if not takes(self.at(size, base))), None)
        if refused is None:
            return lowest, None
        highest = max([self.high, *(size for size in tried if size < refused)])
        while refused - highest > 1:
            middle = (highest + refused) // 2
            highest, refused = (middle, refused) if takes(self.at(middle, base)) else (highest, middle)
        return lowest, highest


def families(axes: Sequence[Axis], seen: Sequence[Sizes]) -> list[Family]:
    grouped: dict[tuple[int, ...], dict[Axis, int]] = {}
    for axis in axes:
        series = _series(axis, seen)
        grouped.setdefault(tuple(size - series[0] for size in series), {})[axis] = series[0]
    found = []
    for starts in grouped.values():
        leader, first = next(iter(starts.items()))
        series = _series(leader, seen)
        found.append(Family({axis: start - first for axis, start in starts.items()}, min(series), max(series)))
    return found


def conditions_with_gaps(texts: Sequence[str], moving: Sequence[Family], base: Sizes) -> list[str]:
    """Returns the conditions that cut sizes out of the ranges that the calls span."""
    return [text for text in texts if not all(map(compile_condition(text), _grid(text, moving, base)))]


def _grid(text: str, moving: Sequence[Family], base: Sizes) -> Iterator[Sizes]:
    free = [family for family in moving if family.offsets.keys() & axes_in(text)]
    from_each_end = int(_MAX_COMBINATIONS ** (1 / max(len(free), 1))) // 2 or 1
    spans = [range(family.low, family.high + 1) for family in free]
    sizes = [list(shape) for shape in base]
    named = [(n, axis) for n, family in enumerate(free) for axis in family.offsets.keys() & axes_in(text)]
    for combination in itertools.product(*({*span[:from_each_end], *span[-from_each_end:]} for span in spans)):
        for n, (place, axis) in named:
            sizes[place][axis] = combination[n] + free[n].offsets[place, axis]
        yield sizes
