"""Times candidates in alternating rounds, and counts a win only when it is clear of the noise."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..host.devices import cuda_seconds
from ..records.capture import RecordedCall
from .exported_graph import ExportedGraph
from .replay import Function, Replayer

_MOST_ROUNDS = 21
# A race needs both the rounds and the seconds of one of these.
_ENOUGH = ((5, 4), (3, 15))
_WORTH_SETTLING, _MOST_SECONDS = 1.1, 90
_BLOCK_SECONDS = 0.02
_CLEAR_MARGIN, _CLEAR_SHARE = 1.03, 0.75


@dataclass(frozen=True)
class TimedCandidate:
    """A candidate, or PyTorch, as the race runs it."""

    functions: Sequence[Function]
    """One for each graph."""
    rows: Sequence[int]
    """For each load, the rows of requests that it can answer with one call."""
    overhead: float = 0
    """The seconds that a call loses on its way to another process and back."""


def race(
    candidates: Mapping[str, TimedCandidate], graphs: Sequence[ExportedGraph], replayer: Replayer, device: str
) -> dict[str, list[float]]:
    """For each candidate and round, the seconds that a row of a request costs."""
    clock = _cpu_seconds if device == "cpu" else cuda_seconds
    costs: dict[str, list[float]] = {name: [] for name in candidates}
    start = time.monotonic()
    for number in range(-1, _MOST_ROUNDS):
        if _is_over(costs, number, time.monotonic() - start):
            break
        for name in list(candidates)[:: 1 if number % 2 else -1]:
            candidate, by_rows = candidates[name], {}
            for rows in set(candidate.rows):
                by_rows[rows] = 0.0
                for graph, function in zip(graphs, candidate.functions, strict=True):
                    call = _usual_call(graph.calls, rows)
                    seconds = _best_of_block(function, lambda e=graph, c=call: replayer.arguments(e.group, c), clock)  # type: ignore[misc]
                    by_rows[rows] += (seconds + candidate.overhead) / max(call.entry_rows, 1) * _weight(graph)
            if number >= 0:  # The first round warms up.
                costs[name].append(statistics.geometric_mean(by_rows[rows] for rows in candidate.rows))
    return costs


def _is_over(costs: Mapping[str, Sequence[float]], rounds: int, seconds: float) -> bool:
    if not any(rounds >= enough and seconds > long_enough for enough, long_enough in _ENOUGH):
        return False
    # On a busy machine, one or two disturbed rounds of a few would hide a gain that more of them show.
    pairs = itertools.permutations(costs.values(), 2)
    is_open = any(
        speedup(ours, theirs) > _WORTH_SETTLING and not is_clearly_faster(ours, theirs) for ours, theirs in pairs
    )
    return not is_open or seconds > _MOST_SECONDS


def busiest_call(graphs: Sequence[ExportedGraph]) -> tuple[int, RecordedCall]:
    """The place of the graph that is called most, and its usual call for one row."""
    place = max(range(len(graphs)), key=lambda index: _weight(graphs[index]))
    return place, _usual_call(graphs[place].calls, 1)


def speedup(costs: Sequence[float], over: Sequence[float]) -> float:
    return statistics.median(theirs / ours for ours, theirs in zip(costs, over, strict=True))


def is_clearly_faster(costs: Sequence[float], than: Sequence[float]) -> bool:
    wins = sum(ours < theirs for ours, theirs in zip(costs, than, strict=True))
    return speedup(costs, than) > _CLEAR_MARGIN and wins >= _CLEAR_SHARE * len(costs)


def rank(costs: Mapping[str, Sequence[float]]) -> list[str]:
    """The best first. A candidate passes an earlier one only by being clearly faster."""
    left, ranked = list(costs), []
    while left:
        best = left[0]
        for name in left[1:]:
            if is_clearly_faster(costs[name], costs[best]):
                best = name
        left.remove(best)
        ranked.append(best)
    return ranked


def _weight(graph: ExportedGraph) -> float:
    return sum(call.weight for call in graph.calls if call.typical) or 0.01


def _usual_call(calls: Sequence[RecordedCall], rows: int) -> RecordedCall:
    def distance(call: RecordedCall) -> tuple[bool, int]:
        return not call.typical, abs(call.entry_rows - rows)

    nearest = sorted(
        (call for call in calls if distance(call) == min(map(distance, calls))), key=lambda call: call.elements
    )
    return nearest[len(nearest) // 2]


def _cpu_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _best_of_block(
    function: Function, arguments: Callable[[], Any], clock: Callable[[Callable[[], object]], float]
) -> float:
    # The first calls pay for the threads of the candidate before, which spin on for a while.
    times: list[float] = []
    while sum(times) < _BLOCK_SECONDS and len(times) < 10:
        fresh = arguments()
        times.append(clock(lambda fresh=fresh: function(fresh)))  # type: ignore[misc]
    return min(times)
