"""Measures a build's entry, and its gain over eager PyTorch on the same server."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ..checks.speed import MIN_ROUNDS, Ratio
from ..host.machine import is_busy
from ..records.options import BuildOptions
from ..records.report import Load
from .meter import SHORT_WINDOW_SECONDS, Meter, counted_requests
from .rounds import measure

logger = logging.getLogger(__name__)

BUSY = "other programs kept the cores busy. Build again when the machine is quiet"
_SECONDS_FOR_A_LOAD = 40


@dataclass(frozen=True)
class Measured:
    """What perf_analyzer found."""

    loads: tuple[Load, ...]
    inputs_digest: str
    gains: dict[str, Ratio]
    """By number of clients."""
    why_no_gain: str | None
    """Why a load has none."""


def loads_to_compare(options: BuildOptions, request_seconds: float) -> tuple[tuple[int, ...], str | None]:
    """Returns the loads at which eager PyTorch is quick enough to be measured, and what to say of the others."""
    loads = options.tuning.concurrency
    needed = {clients: MIN_ROUNDS * counted_requests(clients) * request_seconds for clients in loads}
    compared = tuple(clients for clients in loads if needed[clients] <= _SECONDS_FOR_A_LOAD + options.search_time)
    if compared == loads:
        return compared, None
    seconds = max(needed.values())
    return compared, f"eager PyTorch would take about {seconds:.0f} s, which --search-time {seconds:.0f} allows"


def measure_with_gain(
    ours: Meter, baseline: Meter | None, options: BuildOptions, compared: Sequence[int], why_no_gain: str | None
) -> Measured:
    """Measures each load, in alternating rounds with the baseline where it is among `compared`."""
    loads, gains = [], {}
    for clients in options.tuning.concurrency:
        if baseline and clients in compared:
            (load,), (eager,) = measure([ours, baseline], [clients], float("inf"), window=SHORT_WINDOW_SECONDS)
            gains[str(clients)] = Ratio.of(load.throughput_rounds, eager.throughput_rounds)
        else:
            ((load,),) = measure([ours], [clients], _SECONDS_FOR_A_LOAD, window=SHORT_WINDOW_SECONDS)
        logger.info("  %s rounds at concurrency %s are done", len(load.throughput_rounds), clients)
        loads.append(load)
    if gains and is_busy():  # That slows PyTorch's threads most, and so would flatter the graphs.
        gains, why_no_gain = {}, BUSY
    return Measured(tuple(loads), ours.inputs_digest, gains, why_no_gain)
