"""The private names of PyTorch that compiling a package needs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import sympy
import torch
import torch._inductor.config
import torch.fx.experimental._config as shape_config
from torch._inductor.package.package import package_aoti
from torch.export.pt2_archive._package_weights import Weights
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

from ...errors import AttemptFailedError

CAN_CHOOSE_INSTRUCTIONS = hasattr(torch._inductor.config.cpp, "march")
"""Older versions always compile for the CPU at hand."""

WEIGHTS_APART = {
    "aot_inductor.package_constants_in_so": False,
    "aot_inductor.package_constants_on_disk_format": "pickle_weights",
}
"""With these settings, a package holds no weights, and `compile_package` returns them."""

_BEYOND_ANY_SIZE = 1 << 40


def compile_package(
    program: Any, inputs: Mapping[str, torch.Tensor], path: Path, settings: dict[str, Any]
) -> tuple[tuple[str, ...], dict[str, torch.Tensor]]:
    """Writes a package. Returns what it assumes of the sizes of `inputs` without checking, and the weights it lacks."""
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
        ranges = program.range_constraints.items()
        environment.var_to_range.update({size: _bounded(known) for size, known in ranges if size.is_Symbol})
    known = set(_assumptions(environment))
    with torch.no_grad(), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        options = settings | {"aot_inductor.package": True}
        made = torch._inductor.aot_compile(program.module(check_guards=False), *program.example_inputs, options=options)
    assert isinstance(made, list)
    package_aoti(str(path), [file for file in made if not isinstance(file, Weights)])
    weights = {name: tensor for part in made if isinstance(part, Weights) for name, (tensor, _) in part.items()}
    assumed = [expression for expression in _assumptions(environment) if expression not in known]
    names = {symbol: sympy.Symbol(text, integer=True) for text, symbol in before.items() if symbol.is_Symbol}
    if unknown := next((expression for expression in assumed if not expression.free_symbols <= names.keys()), None):
        raise AttemptFailedError(f"the compiler assumed {unknown}, which cannot be checked before a call")
    conditions = (str(PythonPrinter().doprint(expression.xreplace(names))) for expression in assumed)
    return tuple(dict.fromkeys(conditions)), weights


def _bounded(sizes: Any) -> Any:
    """Gives a range of sizes an end. Without one, PyTorch 2.11 cannot tell that `x[:, -1:]` ends where `x` does."""
    return sizes & ValueRanges(sizes.lower, _BEYOND_ANY_SIZE)


def _assumptions(environment: Any) -> Iterator[Any]:
    """Yields the conditions on sizes that a shape environment holds."""
    if environment is not None:
        yield from (guard.expr for guard in environment.guards)
        for checks in environment.deferred_runtime_asserts.values():
            # A package does check what it assumes of sizes that come from values.
            yield from (c.expr for c in checks if not any(map(environment.is_unbacked_symint, c.expr.free_symbols)))
