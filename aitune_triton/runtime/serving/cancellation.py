"""Stops the work for requests that nobody waits for any more."""

import time
from collections.abc import Sequence
from typing import Any

# Asking is a round trip to the server, too slow for every token of a fast model.
_SECONDS_BETWEEN_CHECKS = 0.05


class Cancelled(BaseException):
    """Not an Exception, so that the user's own handlers let it pass."""


class Cancellation:
    def __init__(self) -> None:
        self.watch(())

    def watch(self, requests: Sequence[Any]) -> None:
        self._requests = requests
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def check(self) -> None:
        """Merged requests go on while one of them is wanted."""
        if self._requests and time.monotonic() > self._next_check:
            if all(request.is_cancelled() for request in self._requests):
                raise Cancelled
            self.watch(self._requests)
