"""Finds, in a lowered program, the forms in which `attention.py` writes attention out."""

from typing import Any

from torch.fx import Node

from .graph_edits import operator_name


def attention_ending_in(node: Node) -> tuple[Node, Node] | None:
    """Returns the scores and values of an attention whose result this is, if its mask alone cannot make that NaN.

    So it is without a mask, with a causal one, and where the rows that see no key become zeros.
    """
    sees_any, result, *_ = _operands(node, "where")
    weights, value = _operands(node if result is None else result, "matmul")[:2]
    scores = _operands(weights, "softmax", "_softmax")[0]
    bias = _operands(scores, "add")[1]
    sees = _operands(bias, "where")[0]
    if result is None:
        is_causal = _is_causal(sees) and _is_zero(_operands(bias, "where")[1])
        is_safe = is_causal or _operands(scores, "matmul")[0] is not None
    else:
        tested = _operands(sees_any, "any")[0]
        is_safe = tested is not None and bias is not None and (tested is sees or _operands(tested, "ne")[0] is bias)
    return (scores, value) if is_safe else None


def _is_causal(sees: Any) -> bool:
    """Tells whether a mask shows each query the keys up to its own position, and so at least the first."""
    keys, queries = _operands(sees, "le")[:2]
    return _counts_from_zero(keys) and _counts_from_zero(_operands(queries, "unsqueeze")[0])


def _is_zero(value: Any) -> bool:
    number = _operands(value, "scalar_tensor")[0] if isinstance(value, Node) else value
    return bool(number == 0)


def _counts_from_zero(node: Any) -> bool:
    return len(_operands(node, "arange")) == 1


def _operands(node: Any, *names: str) -> Any:
    """Returns the operands of a node of one of these operators, and for anything else three times None."""
    return node.args if isinstance(node, Node) and operator_name(node) in names else (None, None, None)
