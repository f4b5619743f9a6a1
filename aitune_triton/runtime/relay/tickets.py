"""Tells an ensemble's first step when a request has left the last one.

Without that, the first step would pass everything on to a graph whose queue has no bound. Each request carries a
ticket, which the last step sends back. One that is cancelled or fails on the way never gets there, so tickets expire.
"""

import contextlib
import itertools
import secrets
import socket

import numpy as np

from ..specs import ROWS, TICKET
from ..values.wire import Arrays

_MIN_PATIENCE_SECONDS = 5
_MIN_SCOUT_SECONDS = 0.5


def _address(number: int) -> bytes:
    return f"\0aitune-triton-{number}".encode()  # In the abstract namespace, which needs no file.


class Tickets:
    """The first step's side: the requests that it has passed on."""

    def __init__(self) -> None:
        self._own_number = secrets.randbits(63)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.socket.bind(_address(self._own_number))
        self._numbers = itertools.count()
        self._issued_at: dict[int, float] = {}
        self._last_return = self._last_scout = self._longest_trip = 0.0

    def __len__(self) -> int:
        return len(self._issued_at)

    def issue(self, outputs: Arrays, now: float) -> Arrays:
        """Returns a step's outputs with a new ticket among them."""
        self._issued_at[number := next(self._numbers)] = now
        ticket = np.array([self._own_number, number], np.int64)
        return outputs | {TICKET.name: np.tile(ticket, (len(outputs[ROWS.name]), 1))}

    def collect(self, now: float) -> int:
        """Returns how many requests have left the ensemble since the last time."""
        before = len(self._issued_at)
        with contextlib.suppress(BlockingIOError):
            while True:
                self._take_back(int.from_bytes(self.socket.recv(8), "little"), now)
        if self._issued_at:
            silent_since = max(self._last_return, next(iter(self._issued_at.values())))
            if now > silent_since + max(_MIN_PATIENCE_SECONDS, 2 * self._longest_trip):
                self._issued_at.clear()
            elif now > max(silent_since, self._last_scout) + max(_MIN_SCOUT_SECONDS, 2 * self._longest_trip):
                # All may be lost. One more request then gets through, and its ticket covers theirs.
                del self._issued_at[next(reversed(self._issued_at))]
                self._last_scout = now
        return before - len(self._issued_at)

    def _take_back(self, number: int, now: float) -> None:
        """Frees a ticket and all earlier ones. Triton's queues keep their order, so those are through too, or lost."""
        if number in self._issued_at:
            self._longest_trip = max(now - self._issued_at[number], 0.9 * self._longest_trip)
        self._last_return = now
        for earlier in list(itertools.takewhile(lambda issued: issued <= number, self._issued_at)):
            del self._issued_at[earlier]


class TicketReturn:
    """The last step's side."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def send_back(self, inputs: Arrays) -> None:
        for issuer, number in inputs[TICKET.name][:1].tolist():
            with contextlib.suppress(OSError):  # The first step is unloaded, or busy: a later ticket covers this one.
                self._socket.sendto(number.to_bytes(8, "little", signed=True), _address(issuer))
