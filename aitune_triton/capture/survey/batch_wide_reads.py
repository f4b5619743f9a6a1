"""Finds code that steers by one value for the whole batch, as in `if x.max() > limit`.

No neighbour that a build tries may cross that limit, yet a request could; so such a model is never merged.
"""

import ast
import collections
import functools
import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from ...checks.comparison import Compare
from ...host.files import is_installed_code
from ...runtime.serving.loop_exits import LoopExits
from ...runtime.serving.merging import answer_alone, merge, split_rows
from ...runtime.values.wire import Arrays

_READS = ("__bool__", "__int__", "__float__", "__index__", "item")


class _ReadCounter(TorchFunctionMode):
    def __init__(self, in_library_loops: bool) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()
        self._in_library_loops = in_library_loops

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _READS:
            frame = sys._getframe(1)
            file, line = frame.f_code.co_filename, frame.f_lineno
            counts = not is_installed_code(file) or (self._in_library_loops and not _is_inside_a_module(frame))
            if counts and line not in _checking_lines(file):
                self.counts[f"{file.rpartition('/')[2]}, line {line}"] += 1
        return func(*args, **(kwargs or {}))


def find_batch_wide_read(
    answer: Callable[[Arrays], Arrays], row: Arrays, rows: Arrays, returns_tokens: bool
) -> str | None:
    """`rows` is `row` repeated. A library's loop counts if it decides how many tokens each row gets."""
    counts = []
    for request in (row, rows):
        with _ReadCounter(returns_tokens) as counter:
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


@functools.cache
def _checking_lines(file: str) -> set[int]:
    """Lines that can only raise. After an error, merged requests are answered one by one."""
    return {
        line
        for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise))
        for line in range(node.lineno, (node.test.end_lineno or node.lineno) + 1)
    }
