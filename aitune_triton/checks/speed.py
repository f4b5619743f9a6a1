"""The one way in which speeds are compared: alternating rounds, and the ratio within each round.

Contestants that run side by side share most of their noise, which their ratio cancels. The race of graphs, the search
for a batch size, the serving search, the gain over PyTorch and the regression check all go by this.
"""

import contextlib
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..host.devices import wait_for_gpu

K = TypeVar("K")
T = TypeVar("T")
Clock = Callable[[Callable[[], object]], float]
"""Does some work, and returns the seconds that it took."""

MIN_ROUNDS = 3
"""Fewer say nothing about the noise, so no ratio is reported from them."""

_STANDARD_ERRORS = 2.5
_WORTHWHILE_GAIN = 1.03


@dataclass(frozen=True)
class Ratio:
    """One contestant's figure over another's, in each round."""

    rounds: tuple[float, ...]

    @classmethod
    def of(cls, figures: Sequence[float], over: Sequence[float]) -> "Ratio":
        return cls(tuple(one / other for one, other in zip(figures, over, strict=True)))

    @property
    def median(self) -> float:
        middle = statistics.median_low(self.rounds), statistics.median_high(self.rounds)
        return middle[0] * math.sqrt(middle[1] / middle[0])

    @property
    def range(self) -> tuple[float, float]:
        return min(self.rounds), max(self.rounds)

    @property
    def noise(self) -> float:
        """The factor by which the median may be off, from 1 up."""
        if len(self.rounds) < 2:
            return 1
        error = statistics.stdev(map(math.log, self.rounds)) / math.sqrt(len(self.rounds))
        return math.exp(_STANDARD_ERRORS * error)

    def is_a_gain(self, worthwhile: float = _WORTHWHILE_GAIN) -> bool:
        """Tells whether it is both worth having and beyond the noise."""
        return len(self.rounds) >= MIN_ROUNDS and self.median > max(worthwhile, self.noise)

    def is_settled(self, worthwhile: float = _WORTHWHILE_GAIN) -> bool:
        """Tells whether further rounds would leave `is_a_gain` as it is."""
        is_near = self.median / self.noise <= worthwhile <= self.median * self.noise
        return len(self.rounds) >= MIN_ROUNDS and not is_near


def in_rounds(contestants: Mapping[K, Callable[[], T]], warm_up: bool = True) -> Iterator[dict[K, list[T]]]:
    """Runs each contestant once a round, and yields all readings so far after each round. The caller ends it.

    Without `warm_up`, the caller has warmed them up.
    """
    if warm_up:
        for read in contestants.values():
            read()
    readings: dict[K, list[T]] = {name: [] for name in contestants}
    for direction in itertools.cycle((1, -1)):
        for name in list(contestants)[::direction]:
            readings[name].append(contestants[name]())
        yield readings


def cpu_seconds(work: Callable[[], object]) -> float:
    """Times work by its CPU time, which other programs do not lengthen. It is for use within `on_one_core`."""
    was_collecting = gc.isenabled()
    gc.disable()  # One pass over all imported code takes as long as a hundred calls.
    try:
        start = time.process_time()
        work()
        return max(time.process_time() - start, 1e-7)
    finally:
        if was_collecting:
            gc.enable()


def wall_seconds(work: Callable[[], object]) -> float:
    """Times work of which a GPU does a part."""
    start = time.perf_counter()
    work()
    wait_for_gpu()
    return time.perf_counter() - start


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Gives one thread to PyTorch, and to the runners that are opened meanwhile.

    Threads spin while they wait for each other. On a busy machine, neither the time nor the CPU time of several means
    anything.
    """
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
