"""What a user can ask of a lower precision over a whole data set."""

import numbers
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class AccuracyGate:
    """`metric(expected, actual)` gets PyTorch's results and the tuned model's, as lists in the order of `samples()`."""

    metric: Callable[[list[Any], list[Any]], float]
    samples: Callable[[], Iterable[Any]]
    """Like `sample_inputs`. Nothing is calibrated on these."""
    _: KW_ONLY
    at_least: float | None = None
    at_most: float | None = None

    def __post_init__(self) -> None:
        if not (callable(self.metric) and callable(self.samples)):
            raise TypeError("AccuracyGate takes two functions: the metric, and one that returns the samples")
        bounds = [bound for bound in (self.at_least, self.at_most) if bound is not None]
        if len(bounds) != 1 or not isinstance(bounds[0], numbers.Real):
            raise ValueError("AccuracyGate needs a number as either at_least or at_most")
