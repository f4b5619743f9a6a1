"""Grows a request along each dynamic axis, up to the model's own limit or a ceiling.

Real traffic is wider than the samples. These calls show where the code takes other branches, and prove the graphs
at sizes that no sample has. The sizes are the same on any machine, short of a call that takes minutes.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ...records.stored_calls import size_in_bytes
from ...runtime.values.wire import Arrays

_FACTOR = 4
# After a call this slow, the next would take minutes, in each of the stages that run it.
_MAX_SECONDS = 60
_MAX_BYTES = 4 << 20
# Attention needs memory by the square of the length.
_LEAST_CEILING, _CEILING_OVER_SAMPLES = 1024, 8


@dataclass(frozen=True)
class Direction:
    """One way in which requests vary in size."""

    description: str
    start: int
    """The largest size among the samples."""
    request_at: Callable[[int, int], Arrays]
    """Given a size and a number of rows."""
    unit: int = 1
    """About how much of it makes one position of a sequence."""


@dataclass(frozen=True)
class Growth:
    """What was found along one direction."""

    requests: tuple[tuple[int, Arrays], ...]
    """Those that the model takes, each with its size."""
    limit: str | None
    note: str | None
    """Says that growth was cut short, if it was."""


def grow(directions: Sequence[Direction], answer: Callable[[Arrays], Arrays | None]) -> Iterator[Growth]:
    """Yields what is found along each direction. `answer` gives None where the model fails."""
    for direction in directions:
        yield _Climb(direction, answer).run()


class _Climb:
    """Goes up by steps until the model fails, then halves the gap."""

    def __init__(self, direction: Direction, answer: Callable[[Arrays], Arrays | None]) -> None:
        self._direction = direction
        self._answer = answer
        self._note: str | None = None
        self._last_seconds = 0.0
        self._last_bytes = 0

    def run(self) -> Growth:
        direction = self._direction
        sizes, refused = self._steps()
        if refused:
            largest, refused = self._bisect(sizes[-1] if sizes else direction.start, refused)
            sizes = sorted({*sizes, largest} - {direction.start})
        requests = [(size, direction.request_at(size, 1)) for size in sizes]
        if sizes:  # Rows of different lengths often take another path.
            requests.append((sizes[-1], direction.request_at(sizes[-1], 2)))
        largest = max(sizes, default=direction.start)
        # Said of this one sample: a text of other words has another limit, and JSON that is repeated is no JSON.
        limit = f"In PyTorch, a sample with {direction.description} grown to {largest} works, and at {refused} fails."
        return Growth(tuple(requests), limit if refused else None, self._note)

    def _steps(self) -> tuple[list[int], int | None]:
        """Returns the sizes that were taken, and the one that was not."""
        direction, size, sizes = self._direction, self._direction.start, list[int]()
        ceiling = max(_LEAST_CEILING * direction.unit, _CEILING_OVER_SAMPLES * size)
        if not self._takes(size):
            return [], None
        while size < ceiling and self._last_bytes * _FACTOR <= _MAX_BYTES:
            if self._last_seconds > _MAX_SECONDS:
                self._note = (
                    f"Nothing was proven beyond {direction.description} at {size}, which takes over {_MAX_SECONDS} s. "
                    "To prove a larger size, give a sample of it."
                )
                break
            # A multiple, as some models take only those of a patch size.
            size *= _FACTOR if size * _FACTOR <= ceiling else 2
            if not self._takes(size):
                return sizes, size
            sizes.append(size)
        return sizes, None

    def _bisect(self, taken: int, refused: int) -> tuple[int, int]:
        while refused - taken > 1:
            middle = (taken + refused) // 2
            taken, refused = (middle, refused) if self._takes(middle) else (taken, middle)
        return taken, refused

    def _takes(self, size: int) -> bool:
        # The time on a core, so that a busy machine proves as much as a quiet one.
        request, start = self._direction.request_at(size, 1), time.process_time()
        answer = self._answer(request)
        self._last_seconds = (time.process_time() - start) / torch.get_num_threads()
        self._last_bytes = size_in_bytes(request) + size_in_bytes(answer or {})
        return answer is not None
