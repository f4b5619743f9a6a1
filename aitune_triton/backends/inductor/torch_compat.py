"""The private names of PyTorch that compiling a package needs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import sympy
import torch
import torch._inductor.config
import torch.fx.experimental._config as shape_config
from torch.utils._sympy.printers import PythonPrinter

from ...errors import AttemptFailedError

CAN_CHOOSE_INSTRUCTIONS = hasattr(torch._inductor.config.cpp, "march")
"""Older versions always compile for the CPU at hand."""


def compile_package(
    program: Any, inputs: Mapping[str, torch.Tensor], path: Path, settings: dict[str, Any]
) -> tuple[str, ...]:
    """Writes a package, and returns what the compiler assumed of the sizes of `inputs`. A package does not check it."""
    sizes: dict[str, Any] = {
        f"shape[{name!r}][{axis}]": size
        for name, tensor in inputs.items()
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    }
    before = {text: size.node.expr for text, size in sizes.items()}
    environment = next((size.node.shape_env for size in sizes.values()), None)
    if environment is not None:
        # Loading takes every size to be 2 or more.
        environment.var_to_range.update({s: r for s, r in program.range_constraints.items() if s.is_Symbol})
    known = set(_assumptions(environment))
    with torch.no_grad(), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)
    assumed = [expression for expression in _assumptions(environment) if expression not in known]
    names = {symbol: sympy.Symbol(text, integer=True) for text, symbol in before.items() if symbol.is_Symbol}
    if unknown := next((expression for expression in assumed if not expression.free_symbols <= names.keys()), None):
        raise AttemptFailedError(f"the compiler assumed {unknown}, which cannot be checked before a call")
    return tuple(dict.fromkeys(str(PythonPrinter().doprint(expression.xreplace(names))) for expression in assumed))


def _assumptions(environment: Any) -> Iterator[Any]:
    """Yields the conditions on sizes that a shape environment holds."""
    if environment is not None:
        yield from (guard.expr for guard in environment.guards)
        for checks in environment.deferred_runtime_asserts.values():
            # A package does check what it assumes of sizes that come from values.
            yield from (c.expr for c in checks if not any(map(environment.is_unbacked_symint, c.expr.free_symbols)))
