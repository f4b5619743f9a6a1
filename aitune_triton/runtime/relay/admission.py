"""Decides which requests are accepted, so that under overload the accepted ones are still answered in time.

This is plain logic, which reads no clock. Triton's own queue policy is not used, as it makes the batcher miss wake-ups.
"""

import collections
from collections.abc import Collection

from ..specs import Field, Kind
from ..values.limits import MAX_PADDED_TEXT_BYTES, MAX_REQUEST_TEXT_BYTES
from ..values.wire import Arrays

TARGET_SECONDS = 1.0
"""Past its slots, a model accepts only what it expects to answer in this time."""

_MAX_QUEUED_SECONDS = 1.5
_MAX_QUEUED = 1024
_MAX_BYTES = 1 << 30
_EVIDENCE_SECONDS = 0.25


class Admission:
    """Counts the requests that are accepted and not yet answered. As many as there are `slots` are always accepted.

    With `max_queue`, that many are accepted instead, however long they wait; 0 means any number.
    """

    def __init__(self, slots: int, max_queue: int | None) -> None:
        self._slots = slots
        self._max_queue = max_queue
        self._count = self._bytes = 0
        self._busy_since = 0.0
        self._departures: collections.deque[float] = collections.deque()

    @property
    def is_empty(self) -> bool:
        return not self._count

    def why_refused(self, size: int, now: float) -> str | None:
        if self._count and self._bytes + size > _MAX_BYTES:
            return f"the requests that wait hold {_MAX_BYTES >> 20} MiB"
        if self._max_queue is not None:
            waiting = self._count - self._slots // 2  # The others are at work.
            return f"{self._max_queue} requests wait already" if 0 < self._max_queue <= waiting else None
        if self._count < self._slots:
            return None
        if self._count >= self._slots + _MAX_QUEUED:
            return f"{_MAX_QUEUED} requests wait already"
        # Only the pace under the present load counts. A burst is let in until that is known.
        window = min(now - self._busy_since, TARGET_SECONDS)
        while self._departures and self._departures[0] < now - window:
            self._departures.popleft()
        if window >= _EVIDENCE_SECONDS and self._count * window >= len(self._departures) * TARGET_SECONDS:
            return f"the {self._count} requests before this one would take over {TARGET_SECONDS:g} s"
        return None

    def has_waited_too_long(self, accepted_at: float, now: float) -> bool:
        """Tells whether a request that has no slot yet should be given up. Its client may have left unseen."""
        return self._max_queue is None and now > accepted_at + _MAX_QUEUED_SECONDS

    def enter(self, size: int, now: float) -> None:
        if self._count <= self._slots // 2:
            self._busy_since = now
        self._count += 1
        self._bytes += size

    def leave(self, size: int, now: float, was_served: bool) -> None:
        self._count -= 1
        self._bytes -= size
        if was_served:
            self._departures.append(now)
            while self._departures[0] < now - TARGET_SECONDS:
                self._departures.popleft()


def why_too_much_text(arrays: Arrays, inputs: Collection[Field]) -> str | None:
    """Returns why a request is refused, if tokenising it would hold up all others and take gigabytes."""
    total = 0
    for field in inputs:
        if field.name in arrays and field.kind in (Kind.TEXT_ROWS, Kind.STRING, Kind.JSON_ROWS):
            lengths = [len(row) for row in arrays[field.name].flat][: None if field.shape else 1]
            total += sum(lengths)
            if total > MAX_REQUEST_TEXT_BYTES:
                limit = f"{MAX_REQUEST_TEXT_BYTES >> 20} MiB of text"
                return f"input {field.name!r} takes the request over its limit of {limit}; send it in parts"
            if max(lengths, default=0) * len(lengths) > MAX_PADDED_TEXT_BYTES:
                limit = f"the limit of {MAX_PADDED_TEXT_BYTES >> 20} MiB"
                return f"padded to its longest text, input {field.name!r} would be over {limit}; send it in parts"
    return None
