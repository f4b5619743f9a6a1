"""Decides which request runs its Python next, and which calls of graphs run together.

This is plain logic: it has no threads, reads no clock and runs nothing. `turns.py` carries out what it decides.

    QUEUED --> RUNNING --> DONE
                |   ^
                v   |
          WAITING -> READY
"""

import collections
import enum
import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

GATHER_SECONDS = 0.02
"""While other requests run their Python, a call waits at least this long for them to join it."""

LONG_CALL_SECONDS = 0.15
"""After this, other calls no longer wait for a batch to end."""

LONG_CHUNK_SECONDS = 1.0
"""The same for a chunk of a prompt. It is cut to end well before, and a call beside it would only slow both."""

STEP_PATIENCE_SECONDS = 0.4
"""A step waits behind older chunks that should end within this. Short prompts then join its batch all at once."""

LANE_PAUSE_SECONDS = 1.0
"""After a call that fits no lane, none starts for this long. Each such call would wait for them all to end."""

_MAX_BATCHES_AT_ONCE = 2


class State(enum.Enum):
    """Where a task is in its life."""

    QUEUED = "it has not begun"
    RUNNING = "it has the turn: its Python runs, and no other task's"
    WAITING = "all its threads wait, and one of them for a graph"
    READY = "it can go on, and waits for the turn"
    DONE = "it is answered"


class Grouping(Protocol):
    """The rules by which one graph takes several calls as one."""

    def choose(self, feeds: Sequence[Any]) -> tuple[list[int], bool]:
        """Returns the places of the feeds to run with the first, and whether they fill the graph's batch."""

    def fits_a_lane(self, feeds: Sequence[Any]) -> bool:
        """Tells whether these feeds would run well on a single core."""


@dataclass(eq=False)
class Task:
    """One run of the user's code."""

    state: State = State.QUEUED
    calls: list["Call"] = field(default_factory=list)
    """Those that its threads are waiting in."""
    turns: int = 0
    held_bytes: int = 0
    """Of the tensors of its latest call, such as a cache, or of the cache that this call is filling."""


@dataclass(eq=False)
class Call:
    """One task's call of a graph. Calls with the same `grouping` and `key` can be batched."""

    task: Task
    grouping: Grouping | None = None
    key: Hashable = None
    feed: Any = None
    made_at: float = 0
    is_chunk: bool = False
    is_started: bool = False
    is_done: bool = False


@dataclass(eq=False)
class Batch:
    """Calls that run as one."""

    calls: list[Call]
    started_at: float
    is_in_a_lane: bool = False
    """It runs on one core, beside other such batches."""

    @property
    def is_chunk(self) -> bool:
        return self.calls[0].is_chunk


class Scheduler:
    """Holds the tasks in flight. With `max_in_flight` of 1 they run one after the other.

    With `batch_requests`, no task begins while a batch runs, so that the requests that come meanwhile can be merged.
    Nor does one begin while those in flight hold `max_held_bytes`.

    A batch usually has all `cores`, which idle while Python runs. With more tasks than cores, short batches get one
    core each instead, as a *lane*. They then overlap with Python, and no thread of theirs waits for another.
    """

    def __init__(
        self, max_in_flight: int, batch_requests: bool = False, max_held_bytes: int = sys.maxsize, cores: int = 1
    ) -> None:
        self._cores = cores
        self.max_held_bytes = max_held_bytes
        self._max_in_flight = max_in_flight
        self._batch_requests = batch_requests
        self.running: Task | None = None
        self.queued: collections.deque[Task] = collections.deque()
        self.in_flight: list[Task] = []
        self.batches: list[Batch] = []
        self._ready: collections.deque[Task] = collections.deque()
        self._turns_before_arrival = 0
        self._last_chunk_seconds: float | None = None
        """None if another call has ended since."""
        self._last_batch_seconds = self._graphs_free_since = self._lanes_paused_until = 0.0

    @property
    def others_want_turn(self) -> bool:
        return bool(self._ready) or (bool(self.queued) and self._has_room())

    @property
    def free_bytes(self) -> int:
        return self.max_held_bytes - sum(task.held_bytes for task in self.in_flight)

    def submit(self, task: Task) -> None:
        if not self.queued:
            self._turns_before_arrival = len(self._ready)
        self.queued.append(task)

    def next_in_line(self, now: float) -> Task | None:
        """Returns the task that should get the turn, if that is free. One new task begins in each round."""
        if self.running is not None:
            return None
        may_begin = bool(self.queued) and self._has_room() and not (self._batch_requests and self._is_busy(now))
        if may_begin and not (self._ready and self._turns_before_arrival):
            return self.queued[0]
        return self._ready[0] if self._ready else None

    def give_turn(self, task: Task) -> None:
        if task.state is State.QUEUED:
            self.queued.remove(task)
            self.in_flight.append(task)
            self._turns_before_arrival = len(self._ready)
        else:
            self._ready.remove(task)
            self._turns_before_arrival = max(0, self._turns_before_arrival - 1)
        task.state, task.turns, self.running = State.RUNNING, task.turns + 1, task

    def end_turn(self, task: Task) -> None:
        task.state, self.running = State.WAITING, None

    def make_ready(self, task: Task) -> None:
        if task.state is not State.WAITING:
            return
        task.state = State.READY
        self._ready.append(task)
        if task.turns == 1:  # Most requests end in their second turn, and should not wait behind one that has to begin.
            self._turns_before_arrival = len(self._ready)

    def finish(self, task: Task) -> None:
        """Removes a task that has the turn, or that has not begun."""
        if task.state is State.QUEUED:
            self.queued.remove(task)
        else:
            self.in_flight.remove(task)
            self.running = None
        task.state = State.DONE

    def start_batch(self, now: float) -> Batch | None:
        """Returns the calls that should run now: the oldest that waits, and those that can join it."""
        free_lanes = self._free_lanes(now)
        may_take_all_cores = not self._is_busy(now) and len(self.batches) < _MAX_BATCHES_AT_ONCE
        if not (may_take_all_cores or free_lanes):
            return None
        # By task, so that the rows of a cache stay where the last step left them.
        waiting = [call for task in self.in_flight for call in task.calls if not call.is_started]
        if not waiting:
            return None
        oldest = self._first_in_line(waiting, now)
        if self._is_under_load and not (oldest.grouping and oldest.grouping.fits_a_lane([oldest.feed])):
            self._lanes_paused_until, free_lanes = now + LANE_PAUSE_SECONDS, 0
        if free_lanes:
            # Only the last free lane is worth keeping for a larger batch.
            if free_lanes == 1 and self._is_gathering(oldest, now):
                return None
            chosen, is_in_a_lane = self._group_for_a_lane(oldest, waiting), True
        elif may_take_all_cores:
            (chosen, is_full), is_in_a_lane = _group_of(oldest, waiting), False
            if not is_full and self._is_gathering(oldest, now):
                return None
        else:
            return None
        batch = Batch([call for call in waiting if call in chosen], now, is_in_a_lane)
        for call in batch.calls:
            call.is_started = True
        self.batches.append(batch)
        return batch

    def finish_batch(self, batch: Batch, now: float) -> None:
        self.batches.remove(batch)
        self._last_batch_seconds, self._graphs_free_since = min(now - batch.started_at, LONG_CALL_SECONDS), now
        self._last_chunk_seconds = now - batch.started_at if batch.is_chunk else None
        for call in batch.calls:
            call.is_done = True
            self.make_ready(call.task)

    def split_batch(self, batch: Batch) -> None:
        """Takes back a batch that has failed. Each of its calls waits again, to show alone whether it was the cause."""
        self.batches.remove(batch)
        for call in batch.calls:
            call.is_started, call.grouping = False, None

    def _first_in_line(self, waiting: Sequence[Call], now: float) -> Call:
        """Returns the oldest call, or else a step that cannot wait for one more chunk like the last."""
        if (seconds := self._last_chunk_seconds) is not None:
            overdue = [c for c in waiting if not c.is_chunk and now + seconds > c.made_at + STEP_PATIENCE_SECONDS]
            waiting = overdue or waiting
        return min(waiting, key=lambda call: call.made_at)

    def _is_gathering(self, oldest: Call, now: float) -> bool:
        """Tells whether a call should still wait for those that the running Python may bring."""
        patience = max(GATHER_SECONDS, self._last_batch_seconds)
        return self.running is not None and now < max(oldest.made_at, self._graphs_free_since) + patience

    @property
    def _is_under_load(self) -> bool:
        return 1 < self._cores < len(self.in_flight)

    def _free_lanes(self, now: float) -> int:
        is_allowed = self._is_under_load and now >= self._lanes_paused_until
        has_lanes = is_allowed and all(batch.is_in_a_lane for batch in self.batches)
        return self._cores - len(self.batches) if has_lanes else 0

    def _group_for_a_lane(self, oldest: Call, waiting: Sequence[Call]) -> list[Call]:
        """Returns no more than one lane's share of the tasks' calls, or the other lanes would idle."""
        assert oldest.grouping
        others = [call for call in _group_of(oldest, waiting)[0] if call is not oldest]
        chosen = [oldest, *others][: math.ceil(len(self.in_flight) / self._cores)]
        while len(chosen) > 1 and not oldest.grouping.fits_a_lane([call.feed for call in chosen]):
            chosen.pop()
        return chosen

    def _has_room(self) -> bool:
        return len(self.in_flight) < self._max_in_flight and self.free_bytes > 0

    def _is_busy(self, now: float) -> bool:
        return any(
            now < batch.started_at + (LONG_CHUNK_SECONDS if batch.is_chunk else LONG_CALL_SECONDS)
            for batch in self.batches
        )


def _group_of(oldest: Call, waiting: Sequence[Call]) -> tuple[list[Call], bool]:
    if oldest.grouping is None:
        return [oldest], True
    others = [call for call in waiting if call is not oldest and call.grouping is oldest.grouping]
    alike = [oldest, *(call for call in others if call.key == oldest.key)]
    places, is_full = oldest.grouping.choose([call.feed for call in alike])
    return [alike[place] for place in places], is_full
