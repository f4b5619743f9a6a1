"""The private names of PyTorch that exporting needs. A new version of it should need changes only in this folder."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
import torch.fx.experimental._config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.printers import PythonPrinter

__all__ = ["TorchDispatchMode"]

NEWEST_TESTED = (2, 16)
TORCH_FOLDER = Path(torch.__file__).parent
FUSED_ATTENTION_KERNELS = (torch.ops.aten._transformer_encoder_layer_fwd, torch.ops.aten._native_multi_head_attention)


def sizes_may_be_one() -> contextlib.AbstractContextManager[Any]:
    """Lets dynamic sizes be 1.

    Without this, the exporter takes every dynamic size to be 2 or more, and keeps no note of it.
    """
    patch: contextlib.AbstractContextManager[Any] = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    return patch


def assume_equal(first: Any, second: Any) -> None:
    torch._check(first == second)


def version_of(tensor: torch.Tensor) -> int:
    return int(tensor._version)


def writes_in_place(operator: Any) -> bool:
    return bool(getattr(getattr(operator, "_schema", None), "is_mutable", False))


def own_symbol(size: torch.SymInt) -> Any:
    """Returns a size's symbol as it was made, before the trace found it equal to something else."""
    return size.node._expr


def assumptions(environment: Any) -> Iterator[tuple[Any, str, int]]:
    """Yields all that a trace took to be true, each with the file and line that asked, where those are known."""
    for guard in environment.guards:
        frame = guard.sloc.framework_loc
        yield guard.expr, getattr(frame, "filename", ""), getattr(frame, "lineno", 0)
    for check in itertools.chain.from_iterable(environment.deferred_runtime_asserts.values()):
        yield check.expr, "", 0
    for symbol, bounds in environment.var_to_range.items():
        if bounds.is_int and bounds.lower.is_Integer and bounds.lower > 1:
            yield sympy.Ge(symbol, bounds.lower, evaluate=False), str(TORCH_FOLDER), 0
        if bounds.is_int and bounds.upper.is_Integer:
            yield sympy.Le(symbol, bounds.upper, evaluate=False), str(TORCH_FOLDER), 0


def as_python(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))
