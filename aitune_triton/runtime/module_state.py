"""A graph freezes a module's attributes and weights. This notices when code has changed them since."""

import itertools
import operator
from typing import Any

import torch


class FrozenState:
    def __init__(self, module: torch.nn.Module) -> None:
        members = list(module.modules())
        # Identity is enough, and cheap enough to check on every call.
        self._tables: list[dict[Any, Any]] = [
            table
            for member in members
            for table in (vars(member), member._parameters, member._buffers, member._modules)
            if table
        ]
        self._tables += [hooks for m in members[1:] for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._tensors = [t for t in itertools.chain(module.parameters(), module.buffers()) if not t.is_inference()]
        self._values = self._current_values()
        self._versions = self._current_versions()

    def has_changed(self) -> bool:
        values = self._current_values()
        same_values = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return not same_values or self._current_versions() != self._versions

    def _current_values(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))

    def _current_versions(self) -> list[int]:
        return [tensor._version for tensor in self._tensors]
