"""The rewrites that make a trace mean in ONNX what it means in PyTorch, in the order that they run."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph

from . import division, float_sizes, formulas, integers, mixed_dtypes, resizing
from .assertions import check_assertions
from .attention import rewrite_attention
from .nan_checks import check_for_nan
from .value_checks import ValueChecks

Rewrite = Callable[[Graph, ValueChecks], None]

REWRITES: tuple[Rewrite, ...] = (rewrite_attention,)
"""Of the trace, as the model's code made it."""

LOWERINGS: dict[Any, Callable[..., Any]] = {
    **division.LOWERINGS,
    **formulas.LOWERINGS,
    **integers.LOWERINGS,
    **mixed_dtypes.LOWERINGS,
    **resizing.LOWERINGS,
}
"""An operator in terms of others, as a function on tensors. It returns NotImplemented for the cases that it leaves."""

LATE_REWRITES: tuple[Rewrite, ...] = (check_for_nan, check_assertions, float_sizes.keep_float_sizes_exact)
"""Of the lowered program, which writes nothing in place and has its types promoted."""

TRANSLATIONS: dict[Any, Callable[..., Any]] = {**float_sizes.TRANSLATIONS}
"""An operator in terms of ONNX's."""
