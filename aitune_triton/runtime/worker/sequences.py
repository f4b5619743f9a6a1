"""Keeps each sequence's version of the model's state from one of its requests to the next."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..pipeline import Pipeline
from ..state.own_objects import HeldMemory, OwnObjects
from ..state.snapshot import Changes, Snapshot, put_back
from ..values.limits import (
    MAX_ALL_SEQUENCES_BYTES,
    MAX_SEQUENCE_BYTES,
    MAX_SEQUENCES,
    MAX_VIEWED_BYTES,
    SEQUENCE_IDLE_SECONDS,
)
from ..values.messages import Failure, Fault, SequencePlace, Stopped
from ..values.refusal import RefusedError
from .tally import Metric, Tally

_NOTHING = OwnObjects([])


@dataclass
class _Sequence:
    """A sequence between two of its requests."""

    start_number: int | None
    changes: Changes
    own_objects: OwnObjects
    """The objects that its requests made, such as a list that grows. A failed request's changes are undone."""
    answered_at: float | None
    """None while one of its requests runs."""


class Sequences:
    """Holds the live sequences of one worker. The relay hands on one request of each at a time."""

    def __init__(
        self, pipeline: Pipeline, usual: Snapshot, tally: Tally, require_running: Callable[[], object]
    ) -> None:
        self._require_running = require_running
        self._pipeline = pipeline
        self._usual = usual
        self._tally = tally
        self._live: dict[int | str, _Sequence] = {}
        self._held = HeldMemory(free=usual.storage_addresses)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def resumed(self, place: SequencePlace) -> Iterator[None]:
        """Puts a sequence's state in place, and keeps what the request makes of it, unless the request fails."""
        sequence = self._start(place) if place.is_first else self._find(place)
        is_kept = not place.is_first
        try:
            put_back(sequence.changes)
            if place.is_first:
                self._pipeline.start_sequence()
            yield
            self._require_running()  # The user's code may have caught the error that stopped it.
            if not place.is_last:
                self._keep(sequence)
                is_kept = True
        except BaseException:
            sequence.own_objects.restore()
            raise
        finally:
            sequence.answered_at = time.monotonic()
            if place.is_last or not is_kept:
                self.end(place.id)

    def end(self, name: int | str) -> None:
        """Forgets a sequence, if it is live. Its next request then fails, unless that starts it again."""
        with self._lock:
            if name in self._live:
                self._remove(name, "ended")

    def drop_idle_ones(self, now: float) -> None:
        """Forgets the sequences that have been silent too long. Triton frees their places, and does not say so."""
        with self._lock:
            times = {name: sequence.answered_at or now for name, sequence in self._live.items()}
            for name in (name for name, answered_at in times.items() if now > answered_at + SEQUENCE_IDLE_SECONDS):
                self._remove(name, "expired")

    def _start(self, place: SequencePlace) -> _Sequence:
        self.end(place.id)
        with self._lock:
            if len(self._live) >= MAX_SEQUENCES:
                message = f"the model has {MAX_SEQUENCES} live sequences, which is its limit; end one, or try later"
                raise Stopped(Failure(Fault.OVERLOADED, message))
            sequence = self._live[place.id] = _Sequence(place.start_number, [], _NOTHING, None)
        self._tally.add(Metric.SEQUENCES, event="started")
        return sequence

    def _find(self, place: SequencePlace) -> _Sequence:
        with self._lock:
            sequence = self._live.get(place.id)
            if sequence is None or sequence.start_number != place.start_number:
                raise RefusedError(
                    f"sequence {place.id!r} has no state here: it was silent for {SEQUENCE_IDLE_SECONDS} s, its first "
                    "request or a response failed, or the model was loaded again; start it again, with sequence_start"
                )
            sequence.answered_at = None
        return sequence

    def _keep(self, sequence: _Sequence) -> None:
        """Saves the model's present state as the sequence's own. Raises if that passes a limit."""
        changes = [(cell, cell.read()) for cell in self._usual.changed_cells()]
        own_objects = OwnObjects([content for _, content in changes], shared=self._usual.objects)
        if own_objects.size_in_bytes > MAX_SEQUENCE_BYTES:
            raise RefusedError(f"the sequence's state would pass its limit of {MAX_SEQUENCE_BYTES >> 20} MiB")
        if self._held.viewed_bytes(own_objects) > MAX_VIEWED_BYTES:
            raise RefusedError(
                f"the sequence's state would keep over {MAX_VIEWED_BYTES >> 20} MiB alive, through views of larger "
                "tensors; keep a clone() of the part that it needs"
            )
        with self._lock:
            self._held.replace(sequence.own_objects, own_objects)
            if self._held.total_bytes > MAX_ALL_SEQUENCES_BYTES:
                self._held.replace(own_objects, sequence.own_objects)
                message = f"the state of all sequences would pass its limit of {MAX_ALL_SEQUENCES_BYTES >> 20} MiB"
                raise Stopped(Failure(Fault.OVERLOADED, message))
            sequence.changes, sequence.own_objects = changes, own_objects

    def _remove(self, name: int | str, event: str) -> None:
        self._held.replace(self._live.pop(name).own_objects, _NOTHING)
        self._tally.add(Metric.SEQUENCES, event=event)
