"""Writes PyTorch's attention out in a trace, as the exporter's own translation is both slower and wrong.

PyTorch gives zeros for a query that may see no key; the exporter gives the mean of the values. It also spends a
dozen nodes on each transposition of the keys. The fused kernels of `nn.MultiheadAttention`, which no trace takes,
give NaN for such a query.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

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
    """For a backend that has PyTorch's own attention, which is right for the rest."""
    _rewrite(graph, [node for node in _attention_nodes(graph) if node.meta.get("is_fused")])


def _rewrite(graph: Graph, nodes: list[Node]) -> None:
    call = caller(graph)
    for node in nodes:
        given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
        users, mask = list(node.users), given.get("attn_mask")
        _allow_any_layout(node)
        with graph.inserting_before(node.next):
            result = _written_out(call, given) or node
            if mask is not None and not node.meta.get("is_fused"):
                sees = mask if _is_bool(mask) else call(aten.ne.Scalar, mask, float("-inf"))
                result = call(aten.where.ScalarOther, call(aten.any.dim, sees, -1, True), result, 0.0)
        if result is not node:
            result.meta["val"] = node.meta["val"]
        for user in users:
            user.replace_input_with(node, result)
        if not node.users:
            graph.erase_node(node)


def _allow_any_layout(node: Node) -> None:
    """PyTorch's kernel lays its result out so that `view` joins the heads, and a trace drops `contiguous` then."""
    for user in node.users:
        if user.target == aten.view.default:
            user.target = aten.reshape.default
        elif operator_name(user) in ("permute", "transpose"):
            _allow_any_layout(user)


def _attention_nodes(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default))


def _written_out(call: Call, given: dict[str, Any]) -> Node | None:
    """None for the variants that are left to the exporter."""
    query, mask = given["query"].meta["val"], given.get("attn_mask")
    scale = given.get("scale")
    if scale is None and isinstance(query.shape[-1], int):
        scale = query.shape[-1] ** -0.5
    is_plain = not any(given.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
    if not (is_plain and isinstance(scale, float) and query.dtype == torch.float32):
        return None
    keys = call(aten.transpose.int, given["key"], -2, -1)
    scores = call(aten.matmul.default, call(aten.mul.Tensor, given["query"], scale), keys)
    if mask is not None:
        bias = call(aten.where.Scalar, mask, 0.0, float("-inf")) if _is_bool(mask) else mask
        scores = call(aten.add.Tensor, scores, bias)
    return call(aten.matmul.default, call(aten.softmax.int, scores, -1), given["value"])


def _is_bool(node: Node) -> bool:
    return bool(node.meta["val"].dtype == torch.bool)
