"""Which modules ran, and for how long."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import torch


def display_path(path: str) -> str:
    """Names a module for a user. A path in brackets is one that no module of theirs has."""
    return path.strip("()") or "the model"


@dataclass(frozen=True)
class ModuleInfo:
    """One module that ran. Times are in seconds, and include the modules that it calls."""

    module: "torch.nn.Module" = field(repr=False)
    name: str
    """The name of its class."""
    object_path: str
    """Dotted, such as `stages.0`; empty for the inspected object itself."""
    parent: "ModuleInfo | None" = field(repr=False)
    depth: int
    execution_count: int
    total_execution_time: float
    share: float
    """Its part of the whole time, from 0 to 1."""
    input_types: tuple[str, ...]
    output_types: tuple[str, ...]
    num_parameters: int
    num_layers: int
    precisions: tuple[str, ...]

    @property
    def average_execution_time(self) -> float:
        return self.total_execution_time / self.execution_count


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`."""

    modules: tuple[ModuleInfo, ...]
    """In the order of their first calls."""
    total_execution_time: float
    _callees: dict[str | None, tuple[ModuleInfo, ...]] = field(repr=False)
    """The modules that each one calls; under None, those called from outside any module."""

    def get_modules(self, min_execution_percentage: float | None = None, limit: int | None = None) -> list[ModuleInfo]:
        """Returns the topmost modules that ran, slowest first. The threshold is a fraction of 1."""
        if not 0 <= (min_execution_percentage or 0) <= 1:
            raise ValueError("min_execution_percentage is a fraction from 0 to 1")
        heavy = heavy_modules(self, None, min_execution_percentage or 0)
        return sorted(heavy, key=lambda info: -info.total_execution_time)[:limit]

    def describe(self) -> None:
        """Print the modules as a tree."""
        table = Table("Module", box=None)
        for heading in ("Calls", "Total ms", "Mean ms", "Share", "Parameters", "Layers", "Precisions"):
            table.add_column(heading, justify="right")
        top = min((info.depth for info in self.modules), default=0)
        for info in _in_tree_order(self.modules, None):
            table.add_row(
                Text(f"{'  ' * (info.depth - top)}{display_path(info.object_path)}: {info.name}"),
                str(info.execution_count),
                f"{info.total_execution_time * 1e3:.2f}",
                f"{info.average_execution_time * 1e3:.2f}",
                f"{info.share:.1%}",
                f"{info.num_parameters:,}",
                str(info.num_layers),
                ", ".join(info.precisions),
            )
        console = Console()
        console.width = console.width if console.is_terminal else 200
        console.print(table)


def heavy_modules(inspection: Inspection, caller: str | None, min_share: float) -> list[ModuleInfo]:
    return [info for info in inspection._callees.get(caller, ()) if info.share >= min_share]


def module_rows(inspection: Inspection) -> tuple[dict[str, Any], ...]:
    """Returns the modules as JSON."""
    return tuple(
        {f.name: getattr(info, f.name) for f in fields(info) if f.repr}
        | {"average_execution_time": info.average_execution_time, "parent": info.parent and info.parent.object_path}
        for info in _in_tree_order(inspection.modules, None)
    )


def _in_tree_order(modules: Iterable[ModuleInfo], parent: ModuleInfo | None) -> Iterator[ModuleInfo]:
    for info in modules:
        if info.parent is parent:
            yield info
            yield from _in_tree_order(modules, info)
