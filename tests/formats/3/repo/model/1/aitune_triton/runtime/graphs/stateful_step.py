"""Presents a module that keeps state on itself as one that takes its state and returns it, with every batch axis first.

That is a module like any other, which can be recorded, traced and batched. Whatever the `Adapter` says, calling through
it does what calling the module does: the adapter only decides whether a graph can stand for it.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ..specs import Adapter
from .stand_in import ForwardStandIn

Tables = dict[str, tuple[dict[str, Any], str]]


class StatefulStep(torch.nn.Module):
    """Its `forward` puts the given state on the module, calls that, and takes the state off again."""

    def __init__(self, module: torch.nn.Module, adapter: Adapter) -> None:
        super().__init__()
        self.module = module
        self.adapter = adapter
        self.stand_in = _ThroughStep(module, self)
        self.original = self.stand_in.original

    def forward(self, arguments: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
        axes, before = self.adapter.batch_axes, self.read_state()
        self.write_state(with_axes_moved(state, "state", axes, to_front=False))
        try:
            result = self.stand_in.binder.call(
                self.original, with_axes_moved(arguments, "arguments", axes, to_front=False)
            )
            after = self.read_state()
        finally:
            self.write_state(before)
        return with_axes_moved(result, "result", axes, to_front=True), with_axes_moved(
            after, "state", axes, to_front=True
        )

    def read_state(self) -> dict[str, Any]:
        return {path: table[name] for path, (table, name) in self.tables().items() if name in table}

    def write_state(self, state: Mapping[str, Any]) -> None:
        for path, (table, name) in self.tables().items():
            if path in state:
                table[name] = state[path]
            else:
                table.pop(name, None)

    def tables(self) -> Tables:
        """Returns, by the path of each part of the state, the dict that holds it and its name there."""
        tables: Tables = {}
        for path in self.adapter.state:
            owner_path, _, name = path.rpartition(".")
            owner = self.module.get_submodule(owner_path)
            tables[path] = (owner._buffers if name in owner._buffers else vars(owner)), name
        return tables


class _ThroughStep(ForwardStandIn):
    """Takes the place of the module's `forward`, and calls the step."""

    def __init__(self, module: torch.nn.Module, step: StatefulStep) -> None:
        super().__init__(module)
        self._step = step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        step, axes = self._step, self._step.adapter.batch_axes
        arguments = with_axes_moved(self.binder.canonical(args, kwargs), "arguments", axes, to_front=True)
        result, state = step.forward(arguments, with_axes_moved(step.read_state(), "state", axes, to_front=True))
        step.write_state(with_axes_moved(state, "state", axes, to_front=False))
        return with_axes_moved(result, "result", axes, to_front=False)


def with_axes_moved(value: Any, path: str, axes: Mapping[str, int], to_front: bool) -> Any:
    """Moves the batch axis of tensors to the front, or back. A list or an object may be changed in place, and stays."""
    if not axes:
        return value
    if isinstance(value, torch.Tensor):
        axis = axes.get(path, 0)
        return value.movedim(*((axis, 0) if to_front else (0, axis))) if 0 < axis < value.ndim else value
    if type(value) is tuple:
        return tuple(with_axes_moved(item, f"{path}.{n}", axes, to_front) for n, item in enumerate(value))
    if path in ("arguments", "state"):
        return {name: with_axes_moved(item, f"{path}.{name}", axes, to_front) for name, item in value.items()}
    return value


def entries_passed_in(module: object) -> dict[int, set[str]]:
    """Returns, by the id of their dict, the attributes that a step gets as arguments. No trace freezes those."""
    entries: dict[int, set[str]] = {}
    if isinstance(module, StatefulStep):
        for table, name in module.tables().values():
            entries.setdefault(id(table), set()).add(name)
    return entries
