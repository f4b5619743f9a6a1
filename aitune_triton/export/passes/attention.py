"""Writes PyTorch's attention out in a trace, as the exporter's own translation is both slower and wrong.

PyTorch gives zeros for a query that may see no key; the exporter gives the mean of the values. It also spends a
dozen nodes on each transposition of the keys. The fused kernels of `nn.MultiheadAttention`, which no trace takes,
give NaN for such a query.

Where several heads of queries share one of keys, the products broadcast over a further axis. Repeating the keys, as
models do, would copy their whole cache several times in each step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..torch_compat import FUSED_ATTENTION_KERNELS, TorchDispatchMode
from .graph_edits import Call, caller, operator_name
from .value_checks import ValueChecks

aten = torch.ops.aten
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


class _FusedKernels(TorchDispatchMode):
    """Notes the tensors that are handed to a fused kernel."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.arguments: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in FUSED_ATTENTION_KERNELS:
            self.arguments.update(map(id, args))
        return func(*args, **(kwargs or {}))


def mark_fused_attention(graph: Graph, module: torch.nn.Module, run_under: Callable[[Any], None]) -> None:
    """Marks the attention of those modules that take a fused kernel when they are not traced."""
    members = module.named_modules(prefix="model", remove_duplicate=False)
    weights = {path: m.in_proj_weight for path, m in members if isinstance(m, torch.nn.MultiheadAttention)}
    if not weights:
        return
    run_under(kernels := _FusedKernels())
    fused = {path for path, weight in weights.items() if weight is not None and id(weight) in kernels.arguments}
    for node in _attention_nodes(graph):
        node.meta["is_fused"] = any(path in fused for path, _ in node.meta.get("nn_module_stack", {}).values())


def rewrite_attention(graph: Graph, _: ValueChecks) -> None:
    _rewrite(graph, _attention_nodes(graph))


def rewrite_fused_attention(graph: Graph) -> None:
    """Writes out only the marked attention, for a backend whose own is PyTorch's and so is right for the rest."""
    _rewrite(graph, [node for node in _attention_nodes(graph) if node.meta.get("is_fused")])


def _rewrite(graph: Graph, nodes: list[Node]) -> None:
    call = caller(graph)
    for node in nodes:
        given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
        users = list(node.users)
        _allow_any_layout(node)
        with graph.inserting_before(node.next):
            result = _written_out(call, given, bool(node.meta.get("is_fused")))
            if result is None:
                result = node if node.meta.get("is_fused") else _zero_where_blind(call, node, given.get("attn_mask"))
        if result is not node:
            result.meta["val"] = node.meta["val"]
        for user in users:
            user.replace_input_with(node, result)
        if not node.users:
            graph.erase_node(node)


def _allow_any_layout(node: Node) -> None:
    """Turns the views of a result into reshapes. Only the layout of PyTorch's kernel lets `view` join the heads."""
    for user in node.users:
        if user.target == aten.view.default:
            user.target = aten.reshape.default
        elif operator_name(user) in ("permute", "transpose"):
            _allow_any_layout(user)


def _attention_nodes(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default))


def _written_out(call: Call, given: dict[str, Any], is_fused: bool) -> Node | None:
    """Adds the products and the softmax of one attention. Returns None for the variants that the exporter keeps."""
    query, key, value, mask = given["query"], given["key"], given["value"], given.get("attn_mask")
    width, scale = query.meta["val"].shape[-1], given.get("scale")
    if scale is None and isinstance(width, int):
        scale = width**-0.5
    if given.get("dropout_p") or not isinstance(scale, float) or query.meta["val"].dtype != torch.float32:
        return None
    shared = _shared_heads(call, given)
    if (given.get("enable_gqa") and shared is None) or (given.get("is_causal") and mask is not None):
        return None
    if shared:
        key, value, heads = shared
        query = call(aten.unflatten.int, query, 1, [heads, query.meta["val"].shape[1] // heads])
        mask = mask and _split_heads_of_mask(call, mask, heads)
    query = call(aten.mul.Tensor, query, _factor_for(call, given["query"], scale))
    scores = call(aten.matmul.default, query, call(aten.transpose.int, key, -2, -1))
    if given.get("is_causal"):
        scores = call(aten.add.Tensor, scores, _bias_of(call, _causal_mask(call, given["query"], given["key"])))
    elif mask is not None:
        scores = call(aten.add.Tensor, scores, _bias_of(call, mask) if _is_bool(mask) else mask)
    result = call(aten.matmul.default, call(aten.softmax.int, scores, -1), value)
    if not is_fused:
        result = _zero_where_blind(call, result, mask)
    return call(aten.flatten.using_ints, result, 1, 2) if shared else result


def _factor_for(call: Call, query: Node, scale: float) -> Node | float:
    """Returns the scale of the queries: as a vector where there is a single one, as in a step of decoding.

    ONNX Runtime would fold a number into the product, which then misses the kernel for one row and takes twice as long.
    """
    example = query.meta["val"]
    *_, count, width = example.shape
    if not (isinstance(count, int) and count == 1 and isinstance(width, int)):
        return scale
    return call(aten.full.default, [width], scale, dtype=example.dtype, device=example.device)


def _zero_where_blind(call: Call, result: Node, mask: Node | None) -> Node:
    """Gives zeros for each query that may see no key."""
    if mask is None:
        return result
    sees = mask if _is_bool(mask) else call(aten.ne.Scalar, mask, float("-inf"))
    return call(aten.where.ScalarOther, call(aten.any.dim, sees, -1, True), result, 0.0)


def _bias_of(call: Call, sees: Node) -> Node:
    return call(aten.where.Scalar, sees, 0.0, float("-inf"))


def _causal_mask(call: Call, query: Node, key: Node) -> Node:
    def positions(of: Node) -> Node:
        example = of.meta["val"]
        return call(aten.arange.default, call(aten.sym_size.int, of, example.ndim - 2), device=example.device)

    return call(aten.le.Tensor, positions(key), call(aten.unsqueeze.default, positions(query), 1))


def _shared_heads(call: Call, given: dict[str, Any]) -> tuple[Node, Node, int] | None:
    """Returns the keys and values as `[rows, heads, 1, positions, width]`, and that number of heads."""
    query, key, value = (given[name].meta["val"] for name in ("query", "key", "value"))
    if not all(tensor.ndim == 4 and isinstance(tensor.shape[1], int) for tensor in (query, key, value)):
        return None
    mask_shape = list(mask.meta["val"].shape) if (mask := given.get("attn_mask")) else []
    can_split_mask = len(mask_shape) <= 2 or (len(mask_shape) == 4 and isinstance(mask_shape[1], int))
    if not can_split_mask or key.shape[1] != value.shape[1]:
        return None
    if given.get("enable_gqa"):
        keys, values = (call(aten.unsqueeze.default, given[name], 2) for name in ("key", "value"))
        return keys, values, key.shape[1]
    single_keys, single_values = _before_repeating(given["key"]), _before_repeating(given["value"])
    if single_keys is None or single_values is None or key.shape[1] != query.shape[1]:
        return None
    heads = single_keys.meta["val"].shape[1]
    return (single_keys, single_values, heads) if heads == single_values.meta["val"].shape[1] else None


def _before_repeating(node: Node) -> Node | None:
    """Returns `x`, if the node is `x.expand(rows, heads, repeats, positions, width)` with its axes 1 and 2 joined."""
    if operator_name(node) != "reshape" or operator_name(expanded := node.all_input_nodes[0]) != "expand":
        return None
    source = expanded.all_input_nodes[0]
    single, joined = source.meta["val"].shape, node.meta["val"].shape
    if len(single) != 5 or not isinstance(single[1], int):
        return None
    pairs = [(single[0], joined[0]), (single[1], expanded.meta["val"].shape[1]), (single[2], 1)]
    pairs += zip(single[3:], joined[2:], strict=True)
    return source if all(statically_known_true(first == second) for first, second in pairs) else None


def _split_heads_of_mask(call: Call, mask: Node, heads: int) -> Node:
    example = mask.meta["val"]
    if example.ndim <= 2:
        return mask
    if example.shape[1] == 1:
        split, example = call(aten.unsqueeze.default, mask, 2), example.unsqueeze(2)
    else:
        sizes = [heads, example.shape[1] // heads]
        split, example = call(aten.unflatten.int, mask, 1, sizes), example.unflatten(1, sizes)
    split.meta["val"] = example
    return split


def _is_bool(node: Node) -> bool:
    return bool(node.meta["val"].dtype == torch.bool)
