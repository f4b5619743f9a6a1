"""How far an answer may be from PyTorch's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    """A value agrees if it is within `atol + rtol * |expected|`."""

    rtol: float
    atol: float
    scaled: bool = False
    """`atol` is a fraction of the largest magnitude in the output."""
    min_equal_share: float | None = None
    """For generation in 16 bits, where a near tie may change the tokens: the share of answers that must be the same."""
