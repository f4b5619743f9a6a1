"""Tells apart the states in which a module is called, such as one for each adapter that a request may choose.

A graph freezes the state that its trace read, so each state gets graphs of its own.
"""

import enum
import types
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...host.files import is_installed_code
from ...runtime.graphs.stand_in import ForwardStandIn
from ...runtime.state.cells import PLAIN, Cell, ItemsCell
from ...runtime.state.snapshot import Changes, Snapshot, put_back

MAX_STATES = 8
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
# A request may give these any value, so a graph for each value that the samples had would serve few.
_QUANTITIES = (int, float, complex, np.number, np.ndarray, torch.Tensor, dict, Cell)


class ChangingStateError(Exception):
    """The module's state changes in a way that no few graphs can follow."""

    def __init__(self, path: str) -> None:
        super().__init__(f"its attribute {path!r} changes as it is used, and a graph would freeze it")


@dataclass(frozen=True, eq=False)
class ModuleState:
    """One state of a module, as its difference from the usual one."""

    usual: Snapshot
    changes: Changes
    settings: Mapping[str, Hashable]
    """What differs, by path."""

    def enter(self) -> None:
        """Puts the module into this state."""
        self.usual.restore()
        put_back(self.changes)


class ModuleStates:
    """The states of one module. Unless it `follows_settings`, only the present one is allowed."""

    def __init__(self, module: torch.nn.Module, follows_settings: bool) -> None:
        self.usual = ModuleState(Snapshot(module, {}), [], {})
        self.must_be_entered = False
        """Whether a call that is made again could find the module in another state than it did."""
        self._snapshot = self.usual.usual
        self._follows_settings = follows_settings
        self._known = [self.usual]

    def before_call(self) -> ModuleState:
        """Returns the present state, or raises `ChangingStateError`."""
        settings = self._settings(self._changes())
        if known := next((state for state in self._known if state.settings == settings), None):
            return known
        if not self._follows_settings or len(self._known) > MAX_STATES:
            raise ChangingStateError(next(iter(settings)))
        changes = [(cell, _without_stand_in(cell)) for cell in self._snapshot.changed_cells()]
        self._known.append(ModuleState(self._snapshot, changes, settings))
        self.must_be_entered = True
        return self._known[-1]

    def after_call(self, before: ModuleState) -> None:
        """Raises `ChangingStateError` if the call has changed the state. Hooks that it has installed are removed.

        Where a graph answers such a call, they are never installed. They are then not there for the next call either.
        """
        changes = self._changes()
        own = {path: value for path, value in changes.items() if path not in before.settings}
        if self._follows_settings and (set_up := hook_set_up(own)):
            self._snapshot.restore(set_up)
            self.must_be_entered = True
            changes = self._changes()
        if differing := self._settings(changes).items() ^ before.settings.items():
            raise ChangingStateError(min(path for path, _ in differing))

    def _changes(self) -> dict[str, Any]:
        """Leaves out the module's own hooks, which run around a graph as they do around `forward`."""
        return {path: value for path, value in self._snapshot.changes().items() if not path.startswith(_HOOK_TABLES)}

    def _settings(self, changes: Mapping[str, Any]) -> dict[str, Hashable]:
        return {path: _as_setting(value, path) for path, value in changes.items()}


def hook_set_up(changes: Mapping[str, Any]) -> set[str]:
    """Returns the paths of the forward hooks that a library has installed, and of the flags that say so.

    Transformers installs those that collect hidden states in the first call that asks for them.
    """
    hooks = {path for path, value in changes.items() if _is_hook_of_a_library(path, value)}
    flags = {path for path, value in changes.items() if value is True and "hook" in path.rpartition(".")[2].lower()}
    # A hook gets another number each time, so only its table's path holds for the next call too.
    tables = {path.rpartition(".")[0] for path in hooks}
    return hooks | tables | flags if hooks else set()


def _is_hook_of_a_library(path: str, value: Any) -> bool:
    is_hook = any(table in path.split(".") for table in _HOOK_TABLES) and isinstance(value, types.FunctionType)
    return is_hook and is_installed_code(value.__code__.co_filename)


def _as_setting(value: Any, path: str) -> Hashable:
    """Describes one choice among a few: a name, a flag, a list of those, or an object."""
    if isinstance(value, ItemsCell):
        value = value.read()
    if isinstance(value, _QUANTITIES) and not isinstance(value, bool | enum.Enum):
        raise ChangingStateError(path)
    if isinstance(value, PLAIN):
        return repr(value)
    if isinstance(value, list | tuple | set | frozenset):
        return type(value), tuple(_as_setting(item, path) for item in value)
    if isinstance(value, types.MethodType):  # It is a new object each time that it is looked up.
        return id(value.__func__), id(value.__self__)
    return id(value)


def _without_stand_in(cell: Cell) -> Any:
    """Reads a cell, less the recorder that is installed for now."""
    content = cell.read()
    stand_in: Any = content.get("forward") if isinstance(content, dict) else None
    if issubclass(type(stand_in), ForwardStandIn):
        if stand_in.was_own_attribute:
            content["forward"] = stand_in.original
        else:
            del content["forward"]
    return content
