"""A graph freezes a module's attributes and weights. This notices when code has changed them since."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

_WRITERS = ("__setattr__", "__delattr__", "add_module", "register_buffer", "register_parameter")
_version_of = operator.attrgetter("_version")


class WriteCounter:
    """Counts writes to any module, so that the long comparison runs only after one. For a process of our own."""

    def __init__(self) -> None:
        self._writes = 0
        for name in _WRITERS:
            setattr(torch.nn.Module, name, self._counting(getattr(torch.nn.Module, name)))

    def __call__(self) -> int:
        return self._writes + RemovableHandle.next_id

    def _counting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self._writes += 1
            return method(*args, **kwargs)

        return counted


class FrozenState:
    def __init__(self, module: torch.nn.Module, writes: WriteCounter | None = None) -> None:
        members = list(module.modules())
        self._tables: list[dict[Any, Any]] = [
            table
            for member in members
            for table in (vars(member), member._parameters, member._buffers, member._modules)
            if table
        ]
        self._tables += [hooks for m in members[1:] for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._tensors = [t for t in itertools.chain(module.parameters(), module.buffers()) if not t.is_inference()]
        self._values = self._current_values()
        self._versions = sum(map(_version_of, self._tensors))
        self._writes = writes
        self._unchanged_at: int | None = None

    def has_changed(self) -> bool:
        if sum(map(_version_of, self._tensors)) != self._versions:
            return True
        writes = self._writes() if self._writes else None
        if writes is None or writes != self._unchanged_at:
            values = self._current_values()
            if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
                return True
            self._unchanged_at = writes
        return False

    def _current_values(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))
