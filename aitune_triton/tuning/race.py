"""Times candidates in this process, so that a busy machine ranks them as a quiet one does.

On a CPU the clock is the CPU time of one thread. On a GPU it is the GPU's own.
"""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..checks.speed import MIN_ROUNDS, Clock, Ratio, cpu_seconds, in_rounds, on_one_core
from ..host.devices import cuda_seconds
from ..records.capture import RecordedCall
from .exported_graph import ExportedGraph
from .replay import Function, Replayer

# While rounds are cheap, a race takes a few more than it must, as so few can agree by chance.
_CHEAP_ROUNDS, _CHEAP_SECONDS = 5, 2
_MAX_ROUNDS, _MAX_SECONDS = 21, 15
_BLOCK_SECONDS, _MAX_BLOCK_CALLS = 0.02, 10


@dataclass(frozen=True)
class TimedCandidate:
    """A candidate, or PyTorch, as the race runs it."""

    open_functions: Callable[[], Sequence[Function]]
    """Gives one for each graph. The race calls it, as a runner gets its threads when it is opened."""
    rows: Sequence[int]
    """For each load, the rows of requests that it can answer with one call."""
    overhead: float = 0
    """The seconds that a call loses on its way to another process and back."""


def race(
    candidates: Mapping[str, TimedCandidate], graphs: Sequence[ExportedGraph], replayer: Replayer, device: str
) -> dict[str, list[float]]:
    """Returns, for each candidate and round, the seconds that a row of a request costs."""
    timer = _Timer(graphs, replayer, cpu_seconds if device == "cpu" else cuda_seconds)
    with on_one_core() if device == "cpu" else contextlib.nullcontext():
        contestants = {
            name: functools.partial(timer.cost, candidate, candidate.open_functions())
            for name, candidate in candidates.items()
        }
        return next(costs for costs in in_rounds(contestants) if _is_over(costs, timer.seconds))


def _is_over(costs: Mapping[str, Sequence[float]], seconds: float) -> bool:
    rounds = min(map(len, costs.values()))
    if rounds < (_CHEAP_ROUNDS if seconds < _CHEAP_SECONDS else MIN_ROUNDS):
        return False
    if rounds >= _MAX_ROUNDS or seconds > _MAX_SECONDS:
        return True
    return all(speedup(later, earlier).is_settled() for earlier, later in itertools.combinations(costs.values(), 2))


def speedup(costs: Sequence[float], over: Sequence[float]) -> Ratio:
    return Ratio.of(over, costs)


def rank(costs: Mapping[str, Sequence[float]]) -> list[str]:
    """Returns the names, the best first. A candidate passes an earlier one only by being clearly faster."""
    left, ranked = list(costs), []
    while left:
        best = left[0]
        for name in left[1:]:
            if speedup(costs[name], costs[best]).is_a_gain():
                best = name
        left.remove(best)
        ranked.append(best)
    return ranked


def busiest_calls(graphs: Sequence[ExportedGraph], rows: Sequence[int]) -> tuple[int, list[RecordedCall]]:
    """Returns the place of the graph that is called most, and its usual call for each number of rows."""
    place = max(range(len(graphs)), key=lambda index: _weight(graphs[index]))
    return place, list(dict.fromkeys(_usual_call(graphs[place].calls, count) for count in rows))


class _Timer:
    """Times the usual calls of a module's graphs, and adds up what that took."""

    def __init__(self, graphs: Sequence[ExportedGraph], replayer: Replayer, clock: Clock) -> None:
        self._graphs = graphs
        self._replayer = replayer
        self._clock = clock
        weights = list(map(_weight, graphs))
        self._shares = [weight / sum(weights) if any(weights) else 1 / len(weights) for weight in weights]
        self.seconds = 0.0

    def cost(self, candidate: TimedCandidate, functions: Sequence[Function]) -> float:
        """Returns the seconds for one row of a mean call, over all loads."""
        by_rows = dict.fromkeys(candidate.rows, 0.0)
        for graph, function, share in zip(self._graphs, functions, self._shares, strict=True):
            if not share:
                continue
            for rows in by_rows:
                call = _usual_call(graph.calls, rows)
                seconds = self._best_of_block(function, functools.partial(self._replayer.arguments, graph.group, call))
                by_rows[rows] += (seconds + candidate.overhead) / max(call.entry_rows, 1) * share
        return statistics.geometric_mean(by_rows[rows] for rows in candidate.rows)

    def _best_of_block(self, function: Function, arguments: Callable[[], Any]) -> float:
        # The first calls find the caches full of the candidate before.
        times: list[float] = []
        while sum(times) < _BLOCK_SECONDS and len(times) < _MAX_BLOCK_CALLS:
            times.append(self._clock(functools.partial(function, arguments())))
        self.seconds += sum(times)
        return min(times)


def _weight(graph: ExportedGraph) -> int:
    return sum(call.weight for call in graph.calls if call.typical)


def _usual_call(calls: Sequence[RecordedCall], rows: int) -> RecordedCall:
    def distance(call: RecordedCall) -> tuple[bool, int]:
        return not call.typical, abs(call.entry_rows - rows)

    least = min(map(distance, calls))
    nearest = sorted((call for call in calls if distance(call) == least), key=lambda call: call.elements)
    return nearest[len(nearest) // 2]
