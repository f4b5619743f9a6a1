"""Measures one or more entries in alternating rounds, so that each figure comes with its noise."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field

from ..records.report import Load, TimeSpent
from .meter import Meter, Reading
from .stream_pace import measure_pace

ROUNDS = 3
_STABLE_RANGE = 0.15


@dataclass
class _Series:
    """The rounds of one entry at one load."""

    readings: list[Reading] = field(default_factory=list)
    time_spent: tuple[TimeSpent, ...] = ()


def measure(
    meters: Sequence[Meter], loads: Sequence[int], seconds: float, advance: Callable[[], None] = lambda: None
) -> list[tuple[Load, ...]]:
    """For each meter, its loads. No round after the first starts unless it can end in time."""
    series = {(meter, clients): _Series() for meter in meters for clients in loads}
    start = time.monotonic()
    for done in range(ROUNDS):
        if done and (time.monotonic() - start) * (done + 1) / done > seconds:
            break
        for clients in loads:
            for meter in meters[:: -1 if done % 2 else 1]:
                _read_into(series[meter, clients], meter, clients)
                advance()
    return [tuple(_summary(meter, clients, series[meter, clients]) for clients in loads) for meter in meters]


def _read_into(series: _Series, meter: Meter, clients: int) -> None:
    with meter.entry.connect() as client:
        before = meter.entry.statistics(client)
        series.readings.append(meter.read(clients))
        after = meter.entry.statistics(client)

    def gained(model: str, unit: str, *phases: str) -> int:
        totals = [[getattr(getattr(s[model].inference_stats, p), unit) for p in phases] for s in (before, after)]
        return int(sum(totals[1]) - sum(totals[0]))

    scale = 1e6 * max(gained(meter.entry.name, "count", "success"), 1)
    series.time_spent = tuple(
        TimeSpent(
            model,
            gained(model, "ns", "queue") / scale,
            gained(model, "ns", "compute_input", "compute_infer", "compute_output") / scale,
        )
        for model in meter.entry.models
        if model in before and model in after
    )


def _summary(meter: Meter, clients: int, series: _Series) -> Load:
    middle = Reading(*map(statistics.median, zip(*map(astuple, series.readings), strict=True)))
    throughputs = tuple(reading.throughput for reading in series.readings)
    return Load(
        concurrency=clients,
        **vars(middle),
        stable=len(throughputs) > 1 and max(throughputs) - min(throughputs) <= _STABLE_RANGE * middle.throughput,
        throughput_rounds=throughputs,
        p95_rounds=tuple(reading.p95_ms for reading in series.readings),
        time_spent=series.time_spent,
        stream=measure_pace(meter.entry, meter.requests, clients) if meter.entry.interface.streams else None,
    )
