"""Stops the work for requests that nobody waits for any more."""

import time
from collections.abc import Callable, Sequence

# Asking is a round trip to the server, too slow for every token of a fast model.
_SECONDS_BETWEEN_CHECKS = 0.05


class Cancelled(BaseException):
    """Not an Exception, so that the user's own handlers let it pass."""


class Cancellation:
    """Watches the requests that are being answered, each named by its place in the batch."""

    def __init__(self, are_cancelled: Callable[[Sequence[int]], bool]) -> None:
        self._are_cancelled = are_cancelled
        self.watch(())

    def watch(self, places: Sequence[int]) -> None:
        self._places = places
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def check(self) -> None:
        """Merged requests go on while one of them is wanted."""
        if self._places and time.monotonic() > self._next_check:
            if self._are_cancelled(self._places):
                raise Cancelled
            self.watch(self._places)
