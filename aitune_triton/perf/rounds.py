"""Measures one or more entries in alternating rounds, so that each figure comes with its noise."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple

from ..checks.speed import MIN_ROUNDS, in_rounds
from ..records.report import Load, TimeSpent
from .meter import USUAL_WINDOW_SECONDS, Meter, Reading
from .stream_pace import measure_pace

_STABLE_RANGE = 0.15
_Round = tuple[Reading, tuple[TimeSpent, ...]]


def measure(
    meters: Sequence[Meter],
    loads: Sequence[int],
    seconds: float,
    advance: Callable[[], None] = lambda: None,
    window: float = USUAL_WINDOW_SECONDS,
) -> list[tuple[Load, ...]]:
    """Returns each meter's loads. No round after the first starts unless it can end within `seconds`."""

    def read(meter: Meter, clients: int, counts: bool) -> _Round:
        result = _read_with_time_spent(meter, clients, window, counts)
        advance()
        return result

    contestants: dict[tuple[Meter, int], Callable[[], _Round]] = {}
    for clients in loads:
        counts = any(meter.is_slow_with(clients) for meter in meters)  # So that all get the same requests.
        contestants |= {(meter, clients): functools.partial(read, meter, clients, counts) for meter in meters}
    start = time.monotonic()
    for done, series in enumerate(in_rounds(contestants, warm_up=False), 1):  # noqa: B007
        if done == MIN_ROUNDS or (time.monotonic() - start) * (done + 1) / done > seconds:
            break
    return [
        tuple(_summary(meter, clients, series[meter, clients], with_pace=meter is meters[0]) for clients in loads)
        for meter in meters
    ]


def _read_with_time_spent(meter: Meter, clients: int, window: float, counts: bool) -> _Round:
    """Takes one reading, and returns it with each model's queue and compute time per request, by Triton's count."""
    with meter.entry.connect() as client:
        before = meter.entry.statistics(client)
        reading = meter.read(clients, window, counts)
        after = meter.entry.statistics(client)

    def gained(model: str, unit: str, *phases: str) -> int:
        totals = [[getattr(getattr(s[model].inference_stats, p), unit) for p in phases] for s in (before, after)]
        return int(sum(totals[1]) - sum(totals[0]))

    scale = 1e6 * max(gained(meter.entry.name, "count", "success"), 1)
    return reading, tuple(
        TimeSpent(
            model,
            gained(model, "ns", "queue") / scale,
            gained(model, "ns", "compute_input", "compute_infer", "compute_output") / scale,
        )
        for model in meter.entry.models
        if model in before and model in after
    )


def _summary(meter: Meter, clients: int, rounds: Sequence[_Round], with_pace: bool) -> Load:
    readings = [reading for reading, _ in rounds]
    middle = Reading(*map(statistics.median, zip(*map(astuple, readings), strict=True)))
    throughputs = tuple(reading.throughput for reading in readings)
    has_pace = with_pace and meter.entry.interface.streams
    return Load(
        concurrency=clients,
        **vars(middle),
        stable=len(throughputs) > 1 and max(throughputs) - min(throughputs) <= _STABLE_RANGE * middle.throughput,
        throughput_rounds=throughputs,
        p95_rounds=tuple(reading.p95_ms for reading in readings),
        time_spent=rounds[-1][1],
        stream=measure_pace(meter.entry, meter.requests, clients) if has_pace else None,
    )
