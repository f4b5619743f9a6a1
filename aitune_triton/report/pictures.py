"""The geometry of the pictures in `report.html`, in pixels."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..backends.precisions import FULL_PRECISION
from ..records.accuracy import Accuracy
from ..records.report import Load, ServedModel
from ..records.tuning import Attempt

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 600, 36, 244
_COLUMN, _ROW = 240, 62


@dataclass(frozen=True)
class Chart:
    """Latency against throughput, in the coordinates of the page."""

    x_ticks: list[tuple[int, str]]
    y_ticks: list[tuple[int, str]]
    series: dict[str, list[tuple[int, int, int]]]
    """For each percentile, its points with their numbers of clients."""


@dataclass(frozen=True)
class TradeOff:
    """Speed against accuracy for one module's candidates, in the coordinates of the page."""

    module: str
    measure: str
    x_ticks: list[tuple[int, str]]
    y_ticks: list[tuple[int, str]]
    points: list[tuple[int, int, Attempt]]
    bound: int | None


@dataclass(frozen=True)
class Graph:
    """The served models as boxes and arrows, in the coordinates of the page."""

    boxes: list[tuple[int, int, ServedModel]]
    edges: list[tuple[int, int, int, int]]
    width: int
    height: int
    box_width: int = 200
    box_height: int = 48


def latency_chart(loads: Sequence[Load]) -> Chart | None:
    if not loads:
        return None
    xs, ys = _ticks(max(load.throughput for load in loads)), _ticks(max(load.p99_ms for load in loads))

    def x(throughput: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * throughput / xs[-1])

    def y(latency: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * latency / ys[-1])

    series = {
        name: [(x(load.throughput), y(getattr(load, name)), load.concurrency) for load in loads]
        for name in ("p50_ms", "p99_ms")
    }
    return Chart([(x(tick), f"{tick:g}") for tick in xs], [(y(tick), f"{tick:g}") for tick in ys], series)


def trade_offs(attempts: Sequence[Attempt], accuracy: Accuracy | None) -> Iterator[TradeOff]:
    """Yields a plot of speed against accuracy for each module on which a lower precision was timed."""
    for module in dict.fromkeys(attempt.module for attempt in attempts):
        timed = [(a, a.speedup) for a in attempts if a.module == module and a.speedup is not None]
        measured = [(a, gain, a.score if accuracy else a.largest_error) for a, gain in timed]
        points = [(attempt, gain, value) for attempt, gain, value in measured if value is not None]
        if any(attempt.candidate.split()[1] != FULL_PRECISION for attempt, _, _ in points):
            yield _trade_off(module, points, accuracy)


def _trade_off(module: str, points: Sequence[tuple[Attempt, float, float]], accuracy: Accuracy | None) -> TradeOff:
    """Lays out one module's plot of speed-up against the gate's score, or against the largest error without a gate."""
    values = [*(value for _, _, value in points), *([accuracy.bound] if accuracy else [0])]
    xs, ys = _ticks(max(gain for _, gain, _ in points)), _ticks(max(values), min(values))

    def x(gain: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * gain / xs[-1])

    def y(value: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - ys[0]) / (ys[-1] - ys[0]))

    return TradeOff(
        module,
        accuracy.metric if accuracy else "largest error",
        [(x(tick), f"{tick:g}") for tick in xs],
        [(y(tick), f"{tick:g}") for tick in ys],
        [(x(gain), y(value), attempt) for attempt, gain, value in points],
        y(accuracy.bound) if accuracy else None,
    )


def _ticks(largest: float, least: float = 0) -> list[float]:
    span = largest - least or 1
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= span)
    return [step * index for index in range(math.floor(least / step), math.ceil((least + span) / step) + 1)]


def served_graph(models: Sequence[ServedModel]) -> Graph:
    """Lays the models out as boxes and arrows, each after those that feed it."""
    places: dict[str, tuple[int, int]] = {}
    filled: collections.Counter[int] = collections.Counter()
    for model in models:
        x = max((places[name][0] + _COLUMN for name in model.fed_by), default=1)
        places[model.name] = (x, 1 + filled[x] * _ROW)
        filled[x] += 1
    middle = Graph.box_height // 2
    edges = [
        (places[name][0] + Graph.box_width, places[name][1] + middle, places[m.name][0], places[m.name][1] + middle)
        for m in models
        for name in m.fed_by
    ]
    boxes = [(*places[model.name], model) for model in models]
    return Graph(boxes, edges, max(filled) + Graph.box_width + 2, max(filled.values()) * _ROW)
