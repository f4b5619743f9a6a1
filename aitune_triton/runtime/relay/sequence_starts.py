"""Ties each request of a sequence to the start that it follows, so that none is answered from another's state.

The worker never sees a start that the relay refuses, and would go on with what it has under the same id.
"""

import collections
import itertools
from dataclasses import replace

from ..values.limits import MAX_SEQUENCES
from ..values.messages import SequencePlace

_MAX_REMEMBERED = 8 * MAX_SEQUENCES


class SequenceStarts:
    """Numbers the starts, in the order in which Triton hands requests over."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._starts: collections.OrderedDict[int | str, int] = collections.OrderedDict()

    def numbered(self, place: SequencePlace) -> SequencePlace:
        start = self._starts.pop(place.id, None)
        if place.is_first:
            start = next(self._numbers)
        if start is not None and not place.is_last:
            self._starts[place.id] = start
        if len(self._starts) > _MAX_REMEMBERED:  # The one that has been silent longest.
            self._starts.popitem(last=False)
        return replace(place, start_number=start)
