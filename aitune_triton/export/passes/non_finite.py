"""Works out where NaN and inf can arise in a lowered program, from finite inputs.

Sums and products of finite values are taken not to overflow. Where they do, the result depends on their order anyway.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from .attention_patterns import attention_ending_in
from .graph_edits import operator_name

_LEAST_POSITIVE = 1e-37


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES_VALUES = names(
    """alias amax amin broadcast_in_dim cat clone contiguous convert_element_type copy detach embedding expand flatten
    flip gather getitem index index_select lift_fresh_copy masked_fill max min minimum narrow permute repeat reshape
    roll select slice slice_scatter select_scatter split split_with_sizes squeeze stack t _to_copy transpose type_as
    unbind unsqueeze _unsafe_view view where scalar_tensor"""
)
_FILL = names("full full_like new_full fill")
READS_ONLY_SIZES = names("zeros zeros_like new_zeros ones ones_like new_ones empty empty_like new_empty sym_size")
_NEVER_NEGATIVE = names("abs relu sigmoid softmax _softmax exp exp2 sqrt rsqrt linalg_vector_norm softplus var cosh")
_KEEP_INF = names("abs neg relu clamp clamp_min clamp_max maximum tril triu constant_pad_nd pad exp")
_END_INF = names("tanh sigmoid hardtanh")
_OVERFLOW = names("exp exp2 expm1 sinh cosh prod cumprod linalg_det _linalg_det ldexp")
_PARTIAL = names(
    """acos asin acosh atanh log1p logit xlogy var var_mean std std_mean nll_loss nll_loss_forward cross_entropy_loss
    cond while_loop scan"""
)


@dataclass(frozen=True)
class Values:
    """What a tensor may hold."""

    low: float = -math.inf
    nan: bool = False
    inf: bool = False

    @property
    def is_positive(self) -> bool:
        return self.low > _LEAST_POSITIVE


class NonFinite:
    """Is told of each node in turn."""

    def __init__(self, graph: Graph, weights: Mapping[Node, torch.Tensor], *, inputs_are_finite: bool) -> None:
        given = Values() if inputs_are_finite else Values(nan=True, inf=True)
        placeholders = graph.find_nodes(op="placeholder")
        self._known = {node: _measured(weights[node]) if node in weights else given for node in placeholders}

    def __getitem__(self, argument: Any) -> Values:
        if isinstance(argument, int | float):
            return Values(
                argument if not math.isnan(argument) else -math.inf, math.isnan(argument), math.isinf(argument)
            )
        return self._known.get(argument, Values())

    def rule_out(self, node: Node, *, inf: bool) -> None:
        """Notes that a check has ruled out NaN at a node, and perhaps inf."""
        self._known[node] = replace(self[node], nan=False, inf=self[node].inf and not inf)

    def same_as(self, node: Node, original: Node) -> None:
        self._known[node] = self[original]

    def visit(self, node: Node) -> None:
        if node.op == "call_function":
            found, dtype = self._infer(node), getattr(node.meta.get("val"), "dtype", None)
            is_exact = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
            self._known[node] = Values(0 if dtype == torch.bool or found.low >= 0 else -math.inf) if is_exact else found

    def _infer(self, node: Node) -> Values:
        """Works out what a node's result may hold, from what is known of its operands."""
        name, args = operator_name(node), node.args
        if name in READS_ONLY_SIZES:
            return Values(1 if "ones" in name or name == "sym_size" else 0)
        if name in _FILL:
            return self[args[-1]]
        if attention := attention_ending_in(node):
            scores, value = attention
            return Values(nan=self[scores].nan or self[value].nan or self[value].inf)
        numbers = [arg for arg in (*args, *node.kwargs.values()) if isinstance(arg, float)]
        operands = [self[arg] for arg in (*node.all_input_nodes, *numbers)]
        nan, inf = any(o.nan for o in operands), any(o.inf for o in operands)
        if name in MOVES_VALUES:
            moved = args[1:] if name == "where" else args[::2] if name == "masked_fill" else args[:1]
            has_one_source = name not in ("cat", "stack", "copy", "slice_scatter", "select_scatter", "min", "minimum")
            is_selection = name in ("where", "masked_fill")
            low = (
                min(self[arg].low for arg in moved) if has_one_source or is_selection else min(o.low for o in operands)
            )
            return Values(low, nan, inf)
        if name == "nan_to_num":
            return Values()
        makes_nan, makes_inf = self._outside_domain(name, args)
        adds_one_inf = name in ("add", "sub") and not (self[args[0]].inf and self[args[1]].inf)
        scales = name in ("mul", "div") and isinstance(args[1], int | float) and 0 < abs(args[1]) < math.inf
        minds_inf = not (name in _KEEP_INF | _END_INF or adds_one_inf or scales)
        stays_inf = inf and name not in _END_INF and name not in ("softmax", "_softmax")
        return Values(self._low(name, node), nan or makes_nan or (inf and minds_inf), makes_inf or stays_inf)

    def _outside_domain(self, name: str, args: Any) -> tuple[bool, bool]:
        """Tells whether an operator can make NaN, and whether inf, from finite values."""
        first = self[args[0]] if args and isinstance(args[0], Node | int | float) else Values()
        match name:
            case "div" | "true_divide" | "truediv" | "fmod":
                is_safe = self[args[1]].is_positive or (isinstance(args[1], int | float) and args[1] != 0)
                return not is_safe and (name == "fmod" or not first.is_positive), not is_safe
            case "reciprocal":
                return False, not first.is_positive
            case "sqrt":
                return first.low < 0, False
            case "rsqrt" | "log" | "log2" | "log10":
                return first.low < 0, not first.is_positive
            case "pow" if isinstance(args[1], int | float):
                return first.low < 0 and args[1] % 1 != 0, args[1] < 0 and not first.is_positive
            case "pow":
                return first.low < 0, True
        return name in _PARTIAL, name in _PARTIAL | _OVERFLOW

    def _low(self, name: str, node: Node) -> float:
        """Returns a lower bound on the result of the operator `name`, or -inf if none is known."""
        args: Any = node.args
        match name:
            case "add" if node.kwargs.get("alpha", 1) == 1:
                total = self[args[0]].low + self[args[1]].low
                return -math.inf if math.isnan(total) else total
            case "mul" | "div" if args[0] is args[1] or min(self[args[0]].low, self[args[1]].low) >= 0:
                return 0
            case "pow" if isinstance(args[1], int | float) and args[1] % 2 == 0:
                return 0
            case "sqrt":
                return math.sqrt(max(self[args[0]].low, 0))
            case "sum" | "mean" | "avg_pool2d" | "cumsum" if self[args[0]].low >= 0:
                return 0
            case "maximum" | "clamp_min":
                return max(self[args[0]].low, self[args[1]].low)
            case "clamp" if len(args) > 1 and args[1] is not None:
                return min(self[bound].low for bound in args[1:] if bound is not None)
        return 0 if name in _NEVER_NEGATIVE else -math.inf


def roughly(weight: torch.Tensor) -> Values:
    """Returns what is likely to hold for the same weight in another checkpoint too."""
    values = _measured(weight)
    if values.low < 0 or isinstance(weight, torch.nn.Parameter):
        return replace(values, low=-math.inf)
    return replace(values, low=2 * _LEAST_POSITIVE if values.low > 2 * _LEAST_POSITIVE else 0)


def rests_on_lows(weights: Mapping[Node, torch.Tensor], assumed: Mapping[Node, Values | None]) -> bool:
    """Tells whether NaN or inf could arise elsewhere in the weights' graph, if only this were known of them."""
    if not weights:
        return False
    graph = next(iter(weights)).graph
    exact, rough = (NonFinite(graph, weights, inputs_are_finite=True) for _ in range(2))
    rough._known |= {node: values for node, values in assumed.items() if values is not None}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        name = operator_name(node)
        if exact._outside_domain(name, node.args) != rough._outside_domain(name, node.args):
            return True
        exact.visit(node)
        rough.visit(node)
    return False


def _measured(weight: torch.Tensor) -> Values:
    if not weight.numel() or weight.is_complex() or weight.dtype == torch.bool:
        return Values()
    low, high = (float(end) for end in weight.detach().aminmax())
    return Values(nan=True, inf=True) if math.isnan(low) else Values(low, inf=math.isinf(low) or math.isinf(high))
