"""Notices when the rows of a merged call disagree about what a loop should do next.

`generate()` runs until every row has ended, and pads the rows that ended early. Whether that padding shows in a
row's answer is known only where the build saw it happen.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_REDUCTIONS = {getattr(home, name) for home in (torch, torch.Tensor) for name in ("all", "any", "max", "min")}


class LoopExits(TorchFunctionMode):
    """An exit test reduces one flag a row to one value. Its place is the name of the function that holds it."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self.held: set[str] = set()
        self.split: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _REDUCTIONS and len(args) == 1 and not kwargs:
            flags = args[0]
            if flags.shape == (self._rows,) and not flags.is_floating_point():
                place = f"{sys._getframe(1).f_code.co_name}.{func.__name__}"
                self.held.add(place)
                if (flags != flags[0]).any():
                    self.split.add(place)
        return func(*args, **(kwargs or {}))
