"""Times candidates in alternating rounds, and counts a win only when it is clear of the noise."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..host.devices import cuda_seconds
from ..records.capture import RecordedCall
from .proof import Export, call_size
from .replay import Function, Replayer

_MOST_ROUNDS = 21
# A race ends when it has both the rounds and the seconds of one of these.
_ENOUGH = ((5, 4), (3, 15))
_BLOCK_SECONDS = 0.02
_CLEAR_MARGIN, _CLEAR_SHARE = 1.03, 0.75


@dataclass(frozen=True)
class TimedCandidate:
    functions: Sequence[Function]
    """One for each export."""
    rows: Sequence[int]
    """For each load, the rows of requests that it can answer with one call."""
    overhead: float = 0
    """The seconds that a call loses on its way to another process and back."""


def race(
    candidates: Mapping[str, TimedCandidate], exports: Sequence[Export], replayer: Replayer, device: str
) -> dict[str, list[float]]:
    """For each candidate and round, the seconds that a row of a request costs."""
    clock = _cpu_seconds if device == "cpu" else cuda_seconds
    costs: dict[str, list[float]] = {name: [] for name in candidates}
    start = time.monotonic()
    for number in range(-1, _MOST_ROUNDS):
        if any(number >= rounds and time.monotonic() - start > seconds for rounds, seconds in _ENOUGH):
            break
        for name in list(candidates)[:: 1 if number % 2 else -1]:
            candidate, by_rows = candidates[name], {}
            for rows in set(candidate.rows):
                by_rows[rows] = 0.0
                for export, function in zip(exports, candidate.functions, strict=True):
                    call = _usual_call(export.calls, rows)
                    seconds = _best_of_block(function, lambda e=export, c=call: replayer.arguments(e.group, c), clock)  # type: ignore[misc]
                    by_rows[rows] += (seconds + candidate.overhead) / max(call.entry_rows, 1) * _weight(export)
            if number >= 0:  # The first round warms up.
                costs[name].append(statistics.geometric_mean(by_rows[rows] for rows in candidate.rows))
    return costs


def busiest_call(exports: Sequence[Export]) -> tuple[int, RecordedCall]:
    """The place of the export that is called most, and its usual call for one row."""
    place = max(range(len(exports)), key=lambda index: _weight(exports[index]))
    return place, _usual_call(exports[place].calls, 1)


def speedup(costs: Sequence[float], over: Sequence[float]) -> float:
    return statistics.median(theirs / ours for ours, theirs in zip(costs, over, strict=True))


def is_clearly_faster(costs: Sequence[float], than: Sequence[float]) -> bool:
    wins = sum(ours < theirs for ours, theirs in zip(costs, than, strict=True))
    return speedup(costs, than) > _CLEAR_MARGIN and wins >= _CLEAR_SHARE * len(costs)


def rank(costs: Mapping[str, Sequence[float]]) -> list[str]:
    """The best first. An candidate passes an earlier one only by being clearly faster."""
    left, ranked = list(costs), []
    while left:
        best = left[0]
        for name in left[1:]:
            if is_clearly_faster(costs[name], costs[best]):
                best = name
        left.remove(best)
        ranked.append(best)
    return ranked


def _weight(export: Export) -> float:
    return sum(call.weight for call in export.calls if call.typical) or 0.01


def _usual_call(calls: Sequence[RecordedCall], rows: int) -> RecordedCall:
    def distance(call: RecordedCall) -> tuple[bool, int]:
        return not call.typical, abs(call.entry_rows - rows)

    nearest = sorted((call for call in calls if distance(call) == min(map(distance, calls))), key=call_size)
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
