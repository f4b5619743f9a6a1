"""Keeps, of any number of items, only those that are the least or the greatest in some measure."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
Measures = Iterable[tuple[Hashable, float]]


class Extremes(Generic[T]):
    """For each measure, the items that had its least and its greatest value."""

    def __init__(self) -> None:
        self._holders: dict[tuple[Hashable, int], tuple[float, T]] = {}

    def is_extreme(self, measures: Measures) -> bool:
        return any(self._beats(key, sign, value) for key, value in measures for sign in (1, -1))

    def offer(self, item: T, measures: Measures) -> None:
        for key, value in measures:
            for sign in (1, -1):
                if self._beats(key, sign, value):
                    self._holders[key, sign] = (sign * value, item)

    def items(self) -> list[T]:
        return list({id(item): item for _, item in self._holders.values()}.values())

    def _beats(self, key: Hashable, sign: int, value: float) -> bool:
        return (key, sign) not in self._holders or sign * value > self._holders[key, sign][0]
