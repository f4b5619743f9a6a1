"""The rewrites that make a trace mean in ONNX what it means in PyTorch, in the order that they run."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from ..torch_compat.exporter_stages import infer_new_values
from . import (
    division,
    domains,
    float64_numbers,
    float_sizes,
    formulas,
    fourier,
    integer_extremes,
    integers,
    long_sums,
    mixed_dtypes,
    resizing,
    selection,
)
from .assertions import check_assertions
from .attention import rewrite_attention
from .kept_in_pytorch import refuse_unfaithful_operators
from .nan_checks import check_for_nan
from .negative_sizes import floor_negative_sizes
from .operands import Lowerings
from .sigmoid import make_sigmoid_exact
from .value_checks import ValueChecks

Rewrite = Callable[[Graph, ValueChecks], None]

REWRITES: Sequence[Rewrite] = (refuse_unfaithful_operators, rewrite_attention)
"""Of the trace, as the model's code made it."""

LOWERINGS: Sequence[Lowerings] = (
    division.LOWERINGS,
    domains.LOWERINGS,
    float64_numbers.LOWERINGS,
    formulas.LOWERINGS,
    fourier.LOWERINGS,
    integer_extremes.LOWERINGS,
    integers.LOWERINGS,
    long_sums.LOWERINGS,
    mixed_dtypes.LOWERINGS,
    resizing.LOWERINGS,
    selection.LOWERINGS,
)
"""An operator in terms of others, as a function on tensors. It returns NotImplemented for the cases that it leaves."""

LATE_REWRITES: Sequence[Rewrite] = (
    check_for_nan,
    check_assertions,
    make_sigmoid_exact,
    floor_negative_sizes,
    float_sizes.keep_float_sizes_exact,
)
"""Of the lowered program, which writes nothing in place and has its types promoted."""

TRANSLATIONS: dict[Any, Callable[..., Any]] = {**float_sizes.TRANSLATIONS, **float64_numbers.TRANSLATIONS}
"""An operator in terms of ONNX's."""


def rewrite_lowered(program: Any, checks: ValueChecks, rewrites: Sequence[Rewrite]) -> None:
    checks.move_to(program)
    for part in program.graph_module.modules():
        assert isinstance(part, GraphModule)
        for rewrite in rewrites:
            rewrite(part.graph, checks if part is program.graph_module else ValueChecks())
        infer_new_values(part.graph)
