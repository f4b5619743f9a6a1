"""Runs the user's code with our stand-ins in it, and lays an error at the right door."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import InternalError, UserCodeError
from ..runtime.graphs.stand_in import ForwardStandIn, installed

T = TypeVar("T")


def observe(stand_ins: Sequence[ForwardStandIn], call: Callable[[], T]) -> T:
    """Makes a call with the stand-ins installed. If it fails only with them, the fault is ours and not the user's."""
    try:
        with installed(stand_ins):
            return call()
    except UserCodeError as error:
        fault = error
    call()
    raise InternalError(fault) from fault
