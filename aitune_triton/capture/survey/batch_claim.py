"""Checks the claim of `batch_requests`: that one call of the code for several requests changes no answer."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from ...checks.comparison import Compare
from ...records.stored_calls import raw_bytes, size_in_bytes
from ...runtime.values.merging import answer_alone, merge, merge_key, split_rows
from ...runtime.values.wire import Arrays, count_rows, take_rows
from .probes import Probe

_MAX_PAIRS = 24
_Row = tuple[str, Arrays]
"""One row of a probe, with the probe's origin."""


def why_claim_is_false(answer: Callable[[Arrays], Arrays], probes: Sequence[Probe], compare: Compare) -> str | None:
    """Puts a short row beside unlike ones: the longest that the model takes, edge values, and rows that fail alone."""
    alone: dict[int, Arrays | Exception] = {}
    for pair in _pairs(probes):
        together = answer_alone(merge([row for _, row in pair]), answer)
        if isinstance(together, Exception):
            continue  # The server then answers each request alone.
        parts = answer_alone(together, lambda merged: split_rows(merged, [1, 1]))
        if isinstance(parts, Exception):
            return str(parts)
        for (origin, row), (other, _), part in zip(pair, reversed(pair), parts, strict=True):
            if id(row) not in alone:
                alone[id(row)] = answer_alone(row, answer)
            if isinstance(expected := alone[id(row)], Exception):
                return f"{origin} fails alone, and is answered beside {other}"
            if problem := compare(expected, part).problem:
                return f"the answer to {origin} changes beside {other} ({problem})"
    return None


def _pairs(probes: Sequence[Probe]) -> Iterator[tuple[_Row, _Row]]:
    kinds: dict[Hashable, dict[bytes, _Row]] = {}
    for probe in probes:
        for place in {0, count_rows(probe.request) - 1} - {-1}:  # Edge values are in the last row.
            row = take_rows(probe.request, slice(place, place + 1))
            content = b"".join(map(raw_bytes, row.values()))
            kinds.setdefault(merge_key(row), {}).setdefault(content, (probe.origin, row))
    groups = [list(rows.values()) for rows in kinds.values() if len(rows) > 1]
    for rows in groups:
        short = min(rows[:4], key=lambda row: (not size_in_bytes(row[1]), size_in_bytes(row[1])))
        # The later probes are the more extreme ones.
        others = sorted((row for row in reversed(rows) if row is not short), key=lambda row: -size_in_bytes(row[1]))
        count = max(_MAX_PAIRS // len(groups), 8)
        for number, other in enumerate([*others[: count - 2], *others[count - 2 :][-2:]]):
            yield (short, other) if number % 2 else (other, short)
