"""Finds a library's loop that steers by one value for the whole batch, as a decoder that stops when all rows have."""

import collections
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from ...checks.comparison import Compare
from ...runtime.values.merging import answer_alone, merge, split_rows
from ...runtime.values.wire import Arrays
from ...runtime.worker.loop_exits import LoopExits
from ...runtime.worker.users_code import checking_lines, is_users, place_of

_READS = ("__bool__", "__int__", "__float__", "__index__", "item")


class _ReadCounter(TorchFunctionMode):
    """Counts, by place, the single values that libraries read between their calls of modules."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _READS:
            frame = sys._getframe(1)
            file = frame.f_code.co_filename
            if not (is_users(file) or _is_inside_a_module(frame) or frame.f_lineno in checking_lines(file)):
                self.counts[place_of(frame)] += 1
        return func(*args, **(kwargs or {}))


def find_batch_wide_read(answer: Callable[[Arrays], Arrays], row: Arrays) -> str | None:
    """The place of a read that is made no more often for two rows than for one."""
    counts = []
    for request in (row, merge([row, row])):
        with _ReadCounter() as counter:
            answer_alone(request, answer)
        counts.append(counter.counts)
    return next((place for place, count in counts[0].items() if counts[1][place] <= count), None)


def watch_loop_exits(
    answer: Callable[[Arrays], Arrays], rows: Sequence[Arrays], compare: Compare
) -> tuple[set[str], set[str]]:
    """The places of all exit tests, and of those where these rows disagreed and still got their own answers."""
    with LoopExits(len(rows)) as exits:
        together = answer_alone(merge(rows), answer)
    if isinstance(together, Exception) or not exits.split:
        return exits.held, set()
    parts = zip(rows, split_rows(together, [1] * len(rows)), strict=True)
    is_harmless = all(
        not isinstance(alone := answer_alone(row, answer), Exception) and not compare(alone, part).problem
        for row, part in parts
    )
    return exits.held, exits.split if is_harmless else set()


def _is_inside_a_module(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame is not None
