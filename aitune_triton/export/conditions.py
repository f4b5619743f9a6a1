"""The conditions on sizes that a trace assumed, as Python expressions that a `Guard` checks on each call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch

from ..runtime.graphs.guard import Sizes, compile_condition
from . import torch_compat

Axis = tuple[int, int]
"""A place in `Sizes`: an axis of a tensor, or a number."""


@dataclass(frozen=True)
class Condition:
    """One assumption, and the line of the model that made it."""

    text: str
    place: str = ""
    about_layout: bool = False
    """PyTorch assumed that a size is not 1, or not all of a buffer, most often only to choose strides."""

    def relaxed(self, seen: Sequence[Sizes]) -> str:
        """Returns the condition, lifted at the lone sizes of these calls that break it only by their memory layout.

        A proof then has to confirm the graph at those sizes.
        """
        lifted: set[tuple[Axis, int]] = set()
        axes = axes_in(self.text)
        for sizes in (sizes for sizes in seen if self.about_layout and not satisfies(sizes, [self.text])):
            for place, axis in axes:
                one_less = [list(shape) for shape in sizes]
                one_less[place][axis] -= 1
                # Only a lone size is a matter of layout. A whole range is another way to compute.
                if sizes[place][axis] == 1 or (len(axes) == 1 and satisfies(one_less, [self.text])):
                    lifted.add(((place, axis), sizes[place][axis]))
        exceptions = [f"{spell_axis(axis)} == {size}" for axis, size in sorted(lifted)]
        return " or ".join([f"({self.text})", *exceptions]) if lifted else self.text


def spell_axis(axis: Axis) -> str:
    return f"shape[{axis[0]}][{axis[1]}]"


def axes_in(text: str) -> list[Axis]:
    return sorted({(int(tensor), int(axis)) for tensor, axis in re.findall(r"shape\[(\d+)]\[(\d+)]", text)})


def assumed_conditions(sizes: Mapping[Axis, Any]) -> list[Condition]:
    """Returns what a trace assumed about its sizes.

    `sizes` are the trace's own values for the axes and numbers that were left open.
    """
    symbolic = {axis: size for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
    conditions = [Condition(f"{spell_axis(axis)} == {size}") for axis, size in sizes.items() if axis not in symbolic]
    if not symbolic:
        return conditions
    environment = next(iter(symbolic.values())).node.shape_env
    names: dict[Any, Any] = {}
    for axis, size in symbolic.items():
        if (symbol := torch_compat.own_symbol(size)).is_Symbol:
            names.setdefault(symbol, sympy.Symbol(spell_axis(axis), integer=True))

    def spell(expression: Any) -> str | None:
        if not expression.free_symbols <= names.keys():
            expression = environment.replace(expression)
        # What is left depends on values, not on the sizes of inputs.
        is_known = expression.free_symbols <= names.keys()
        return torch_compat.as_python(expression.xreplace(names)) if is_known else None

    for axis, size in symbolic.items():
        if (text := spell(size.node.expr)) not in (None, spell_axis(axis)):
            conditions.append(Condition(f"{spell_axis(axis)} == {text}"))
    for expression, file, line in torch_compat.assumptions(environment):
        if (text := spell(expression)) and text != "True":
            is_internal = Path(file).is_relative_to(torch_compat.TORCH_FOLDER)
            place = f"{Path(file).name}, line {line}" if file and not is_internal else ""
            conditions.append(Condition(text, place, is_internal and not isinstance(expression, sympy.Eq)))
    return list(dict.fromkeys(conditions))


def satisfies(sizes: Sizes, texts: Sequence[str]) -> bool:
    return all(compile_condition(text)(sizes) for text in texts)
