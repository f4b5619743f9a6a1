"""The conditions on sizes that a trace assumed, as Python expressions that a `Guard` checks on each call."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from ..runtime.dispatch.guard import compile_condition

Axis = tuple[int, int]
Shapes = Sequence[Sequence[int]]
_MOST_COMBINATIONS = 20_000
_TORCH_FOLDER = Path(torch.__file__).parent


@dataclass(frozen=True)
class Condition:
    text: str
    place: str = ""
    about_layout: bool = False
    """PyTorch assumed that a size is not 1, most often only to choose strides. A check of values can lift it."""

    @property
    def relaxed(self) -> str:
        if not self.about_layout:
            return self.text
        return " or ".join([f"({self.text})", *(f"{_spell(axis)} == 1" for axis in _axes_in(self.text))])


def _spell(axis: Axis) -> str:
    return f"shape[{axis[0]}][{axis[1]}]"


def _axes_in(text: str) -> list[Axis]:
    return sorted({(int(tensor), int(axis)) for tensor, axis in re.findall(r"shape\[(\d+)]\[(\d+)]", text)})


def assumed_conditions(inputs: dict[int, Any], dynamic: Sequence[Axis]) -> list[Condition]:
    """`inputs` are the trace's fake tensors, by their place among the call's tensors."""
    sizes = {axis: inputs[axis[0]].shape[axis[1]] for axis in dynamic}
    symbolic = {axis: size.node for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
    conditions = [Condition(f"{_spell(axis)} == {size}") for axis, size in sizes.items() if axis not in symbolic]
    if not symbolic:
        return conditions
    environment = next(iter(symbolic.values())).shape_env
    names: dict[Any, Any] = {}
    for axis, node in symbolic.items():
        if node._expr.is_Symbol:
            names.setdefault(node._expr, sympy.Symbol(_spell(axis), integer=True))

    def spell(expression: Any) -> str | None:
        if not expression.free_symbols <= names.keys():
            expression = environment.replace(expression)
        # What is left depends on values, not on the sizes of inputs.
        return (
            str(PythonPrinter().doprint(expression.xreplace(names)))
            if expression.free_symbols <= names.keys()
            else None
        )

    for axis, node in symbolic.items():
        if (text := spell(node.expr)) not in (None, _spell(axis)):
            conditions.append(Condition(f"{_spell(axis)} == {text}"))
    for guard in environment.guards:
        if text := spell(guard.expr):
            frame = guard.sloc.framework_loc
            file, line = getattr(frame, "filename", ""), getattr(frame, "lineno", 0)
            is_internal = Path(file).is_relative_to(_TORCH_FOLDER)
            about_layout = is_internal and not isinstance(guard.expr, sympy.Eq)
            conditions.append(Condition(text, "" if is_internal else f"{Path(file).name}, line {line}", about_layout))
    asserts = itertools.chain.from_iterable(environment.deferred_runtime_asserts.values())
    return conditions + [Condition(text) for check in asserts if (text := spell(check.expr))]


def satisfies(shapes: Shapes, texts: Sequence[str]) -> bool:
    return all(compile_condition(text)(shapes) for text in texts)


def size_ranges(seen: Sequence[Shapes]) -> tuple[tuple[tuple[int, int], ...], ...]:
    by_tensor = zip(*seen, strict=True)
    return tuple(tuple((min(sizes), max(sizes)) for sizes in zip(*shapes, strict=True)) for shapes in by_tensor)


def dynamic_axes(seen: Sequence[Shapes]) -> list[Axis]:
    ranges = size_ranges(seen)
    return [(tensor, axis) for tensor, axes in enumerate(ranges) for axis, (low, high) in enumerate(axes) if low < high]


def narrow(texts: Sequence[str], seen: Sequence[Shapes]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The conditions left to check within the recorded ranges, and those of them that cut sizes out of the ranges."""
    ranges = size_ranges(seen)
    leaders: dict[tuple[int, ...], Axis] = {}
    leader_of = {a: leaders.setdefault(tuple(shapes[a[0]][a[1]] for shapes in seen), a) for a in dynamic_axes(seen)}
    kept = [f"{_spell(axis)} == {_spell(leader)}" for axis, leader in leader_of.items() if axis != leader]
    gaps = []
    for text in dict.fromkeys(texts):
        free = sorted({leader_of[axis] for axis in _axes_in(text) if axis in leader_of})
        choices = [range(ranges[tensor][axis][0], ranges[tensor][axis][1] + 1) for tensor, axis in free]
        most = int(_MOST_COMBINATIONS ** (1 / max(len(free), 1))) // 2 or 1
        tried = [sorted({*sizes[:most], *sizes[-most:]}) for sizes in choices]
        grid = _shapes_over(seen[0], _axes_in(text), leader_of, free, tried)
        if not all(map(compile_condition(text), grid)):
            gaps.append(text)
        elif list(map(len, tried)) != list(map(len, choices)):
            kept.append(text)
    return (*kept, *gaps), tuple(gaps)


def _shapes_over(
    base: Shapes, axes: Sequence[Axis], leader_of: dict[Axis, Axis], free: list[Axis], sizes: Sequence[Sequence[int]]
) -> Iterator[Shapes]:
    shapes = [list(shape) for shape in base]
    moving = [(axis, free.index(leader_of[axis])) for axis in axes if axis in leader_of]
    for combination in itertools.product(*sizes):
        for (tensor, axis), place in moving:
            shapes[tensor][axis] = combination[place]
        yield shapes
