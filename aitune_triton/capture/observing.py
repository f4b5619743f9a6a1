"""Runs the user's code with our stand-ins in it, and lays an error at the right door."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import InternalError, UserCodeError
from ..runtime.graphs.stand_in import ForwardStandIn, installed

T = TypeVar("T")


def observe(stand_ins: Sequence[ForwardStandIn], call: Callable[[], T]) -> T:
    """`call` raises `UserCodeError` if it fails. That stands only if it fails without the stand-ins too."""
    try:
        with installed(stand_ins):
            return call()
    except UserCodeError as error:
        fault = error
    call()
    raise InternalError(fault) from fault
