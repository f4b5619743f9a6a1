"""Finds the largest batch that is worth its wait."""

import contextlib
import functools
import math
from collections.abc import Callable

import torch

from ...checks.speed import MIN_ROUNDS, Clock, Ratio, cpu_seconds, in_rounds, on_one_core, wall_seconds
from ...runtime.values.merging import answer_alone
from ...runtime.values.wire import Arrays
from .probes import Axes, resize

_LARGEST_SEARCHED = 256
_WORTHWHILE_GAIN = 1.2
_SLOW_SECONDS = 0.5


def largest_useful_batch(
    answer: Callable[[Arrays], Arrays], base: Arrays, axes: Axes, start: int, budget_ms: float | None
) -> int:
    """Doubles the batch while that clearly raises the rows answered in a second.

    On a CPU it times one core on its share of the rows, so that a busy machine finds the same size.
    """
    on_cpu = not torch.cuda.is_initialized()
    clock: Clock = cpu_seconds if on_cpu else wall_seconds
    cores = min(torch.get_num_threads(), start) if on_cpu else 1

    def request_of(rows: int) -> Arrays:
        return resize(base, dict.fromkeys(axes, rows))

    def fails(rows: int) -> bool:
        return isinstance(answer_alone(request_of(rows), answer), Exception)  # Out of memory, most often.

    def seconds(rows: int) -> float:
        with on_one_core() if on_cpu else contextlib.nullcontext():
            return clock(functools.partial(answer_alone, request_of(rows), answer))

    def is_worth_doubling(rows: int) -> bool:
        share = rows // cores
        if seconds(share) > _SLOW_SECONDS or fails(2 * rows):
            return False
        contestants = {size: functools.partial(seconds, size) for size in (share, 2 * share)}
        times = next(t for t in in_rounds(contestants, warm_up=False) if len(t[share]) == MIN_ROUNDS)
        is_in_time = min(times[2 * share]) * 1e3 <= (budget_ms or math.inf)
        return is_in_time and 2 * Ratio.of(times[share], times[2 * share]).median > _WORTHWHILE_GAIN

    rows = start
    while rows * 2 <= _LARGEST_SEARCHED and is_worth_doubling(rows):
        rows *= 2
    return rows
