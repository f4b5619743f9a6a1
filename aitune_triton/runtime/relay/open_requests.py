"""The requests that a relay has accepted and not yet answered: those in the worker's slots, and those that queue."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..values.board import Board
from ..values.messages import Failure, Request

_MAX_RUNS = 3


@dataclass(eq=False)
class OpenRequest:
    """A request that has not had its last response."""

    request: Request
    sender: Any
    """Triton's way to its client."""
    size: int
    accepted_at: float
    runs: int = 0
    has_responded: bool = False
    failure: Failure | None = None
    """Its outcome, if the worker has been told to stop it."""


class OpenRequests:
    """Hands out the slots in the order of arrival. Of each sequence, one request has a slot at a time."""

    def __init__(self, slots: int) -> None:
        self.queued: collections.deque[OpenRequest] = collections.deque()
        self.in_slots: dict[int, OpenRequest] = {}
        self._free_slots = list(range(slots))

    def __bool__(self) -> bool:
        return bool(self.queued or self.in_slots)

    def next_for_a_slot(self, reserved: int = 0) -> OpenRequest | None:
        """Takes the next request off the queue, if more than `reserved` slots are free."""
        if len(self._free_slots) <= reserved or not self.queued:
            return None
        if self.queued[0].request.sequence is None:
            return self.queued.popleft()
        busy = {opened.request.sequence.id for opened in self.in_slots.values() if opened.request.sequence}
        chosen = next((each for each in self.queued if (own := each.request.sequence) and own.id not in busy), None)
        if chosen:
            self.queued.remove(chosen)
        return chosen

    def give_slot(self, opened: OpenRequest) -> None:
        opened.request = replace(opened.request, slot=self._free_slots.pop())
        opened.runs += 1
        self.in_slots[opened.request.slot] = opened

    def free_slot(self, slot: int) -> OpenRequest:
        self._free_slots.append(slot)
        return self.in_slots.pop(slot)

    def overdue(self, board: Board, before: float) -> list[OpenRequest]:
        """Returns the requests that are at work, and whose time limit was passed before that moment."""
        activities = {opened: board[slot] for slot, opened in self.in_slots.items()}
        return [opened for opened, activity in activities.items() if activity.is_active and activity.deadline < before]

    def at_work(self, board: Board, also_in_graphs: bool) -> list[OpenRequest]:
        """Returns the requests that have the turn, and if asked those in a running batch."""
        activities = {opened: board[slot] for slot, opened in self.in_slots.items()}
        return [each for each, doing in activities.items() if doing.runs_python or (doing.is_active and also_in_graphs)]

    def after_a_loss(self, suspects: list[OpenRequest], all_fail: bool = False) -> Iterator[OpenRequest]:
        """Empties the slots of a lost worker. Yields the requests that fail, and queues the others again, in front.

        One suspect is the cause. Several shared a call, and then each runs once more, in calls of its own.
        """
        for slot in reversed(list(self.in_slots)):
            opened = self.free_slot(slot)
            is_cause = opened in suspects and (len(suspects) == 1 or opened.request.runs_alone)
            if all_fail or is_cause or opened.has_responded or opened.failure or opened.runs >= _MAX_RUNS:
                yield opened
                continue
            if opened in suspects:
                opened.request = replace(opened.request, runs_alone=True)
            self.queued.appendleft(opened)
