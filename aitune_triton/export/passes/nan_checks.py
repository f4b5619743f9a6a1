"""Keeps a NaN or an inf that arises inside a graph from turning into a plausible number.

Runtimes drop NaN in a maximum, a clip or a sort, where PyTorch passes it on. So a tensor is checked where it may hold
one and meets an operator that is not known to carry it. After a check it is known to hold none, so a network pays once.
The result of an attention is checked too: PyTorch's kernels give numbers for some infinite scores, where ours is NaN.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from .attention_patterns import attention_ending_in
from .graph_edits import Call, caller, operator_name
from .non_finite import MOVES_VALUES, READS_ONLY_SIZES, NonFinite, names
from .value_checks import ValueChecks
from .value_sources import all_sources, value_sources

aten = torch.ops.aten

# Right on inf, but not on NaN.
_COMPARES = names(
    """amax amin argmax argmin clamp clamp_max clamp_min hardtanh max maximum min minimum relu relu6 sigmoid sign sort
    tanh topk"""
)
_CARRIES_BOTH = (MOVES_VALUES | READS_ONLY_SIZES) - _COMPARES | names(
    """_assert_async abs add addmm all any atan baddbmm bmm constant_pad_nd conv1d conv2d conv3d convolution cos
    cumsum div dropout eq exp fill floor fmod full_like ge gelu gt index_put isfinite isinf isnan isneginf isposinf
    layer_norm le linear log logical_and logical_not logical_or logical_xor lt masked_scatter matmul mean mm mul
    native_layer_norm ne neg new_full nonzero pad pow reciprocal rsqrt scatter silu sin softmax _softmax sqrt sub
    sum tril triu true_divide _assert_tensor_metadata sym_numel sym_stride"""
)
_CARRIES_INF = _COMPARES | names("log_softmax _log_softmax")
_POINTWISE = names("hardtanh relu relu6 sigmoid sign tanh")


def check_for_nan(graph: Graph, checks: ValueChecks) -> None:
    """Adds a check wherever a NaN or an inf may reach an operator that could lose it, or NaN may leave an attention.

    Where a check could not tell the rows apart, a pointwise operator is made to pass the NaN on instead.
    """
    inputs, call = list(checks.inputs), caller(graph)
    known = NonFinite(graph, checks.weights, inputs_are_finite=bool(inputs))
    by_value, at_all = value_sources(graph, inputs), all_sources(graph, inputs)

    def rows_of(tensor: Node) -> Any:
        shape = tensor.meta["val"].shape
        return shape[:1] if inputs and checks.has_rows(shape) else ()

    def check(tensor: Node, before: Node, *, inf: bool) -> None:
        rows = rows_of(tensor)
        with graph.inserting_before(before):
            good = _holds_none(tensor, len(rows), call, inf=inf, may_hold_inf=known[tensor].inf)
        culprits = checks.name_inputs(by_value[tensor] or at_all[tensor])
        message = f"the values of {culprits} lead to NaN or inf inside the model"
        checks.require(good, rows, message, of_sizes=not by_value[tensor])
        known.rule_out(tensor, inf=inf)

    for node in list(graph.nodes):
        name = operator_name(node)
        is_unsafe = hasattr(node.target, "overloadpacket") and name not in _CARRIES_BOTH
        for operand in filter(_is_float_tensor, node.all_input_nodes if is_unsafe else ()):
            minds_inf = known[operand].inf and name not in _CARRIES_INF and not _is_attention_mask(operand, node)
            if not (known[operand].nan or minds_inf):
                continue
            if not rows_of(operand) and name in _POINTWISE:  # A check could not tell whose row it is.
                known.visit(node)
                known.same_as(result := _pass_nan_around(node, operand, call), node)
                by_value[result], at_all[result] = by_value[node], at_all[node]
            else:
                check(operand, node, inf=minds_inf)
        known.visit(node)
        if known[node].nan and attention_ending_in(node):
            check(node, node.next, inf=False)


def _is_attention_mask(operand: Node, user: Node) -> bool:
    return user.target == aten.scaled_dot_product_attention.default and operand not in user.args[:3]


def _is_float_tensor(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _holds_none(tensor: Node, kept_axes: int, call: Call, *, inf: bool, may_hold_inf: bool) -> Node:
    """Adds a flag that a tensor holds no NaN, or with `inf` no inf either.

    A sum is NaN if any term is, and it is the fastest way through a tensor.
    """
    axes = list(range(kept_axes, tensor.meta["val"].ndim))
    if inf:
        tensor = call(aten.sub.Tensor, tensor, tensor)
    elif may_hold_inf:
        tensor = call(aten.abs.default, tensor)
    total = call(aten.sum.dim_IntList, tensor, axes) if axes else tensor
    return call(aten.logical_not.default, call(aten.isnan.default, total))


def _pass_nan_around(node: Node, operand: Any, call: Call) -> Node:
    users = list(node.users)
    with node.graph.inserting_before(node.next):
        result = call(aten.where.self, call(aten.isnan.default, operand), operand, node)
    result.meta["val"] = node.meta["val"]
    for user in users:
        user.replace_input_with(node, result)
    return result
