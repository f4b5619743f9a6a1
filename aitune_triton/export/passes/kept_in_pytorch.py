"""The operators that disagree with PyTorch and have neither a lowering nor a check. Their module is not exported."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.operator_schemas import normalize_function

from ...errors import AttemptFailedError
from .graph_edits import operator_name
from .operands import is_integer
from .value_checks import ValueChecks

Arguments = dict[str, Any]
"""By name, with a tensor's shape and dtype in place of the tensor."""


def _always(_: Arguments) -> bool:
    return True


def _of_integers(given: Arguments) -> bool:
    tensors = [x for value in given.values() for x in (value if isinstance(value, list) else [value])]
    return any(isinstance(tensor, torch.Tensor) and is_integer(tensor.dtype) for tensor in tensors)


def _with_tensor_ends(given: Arguments) -> bool:
    return isinstance(given["start"], torch.Tensor) or isinstance(given["end"], torch.Tensor)


def _crops_and_repeats(given: Arguments) -> bool:
    return given["mode"] != "constant" and any(isinstance(amount, int) and amount < 0 for amount in given["pad"])


def _pads_past_the_stride(given: Arguments) -> bool:
    """Either list may have one number for all axes."""
    by_axis = zip(itertools.cycle(given["output_padding"]), itertools.cycle(given["stride"]))
    return any(padding >= stride for padding, stride in itertools.islice(by_axis, given["input"].ndim))


_FOURIER_TRANSFORMS = " ".join(
    f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir", "h", "ih") for axes in ("", 2, "n")
)

_REASONS: tuple[tuple[str, Callable[[Arguments], Any], str], ...] = (
    (
        "prod addbmm einsum isclose cosine_embedding_loss tensordot trapz trapezoid cumulative_trapezoid",
        _of_integers,
        "of integers, which ONNX Runtime rounds when they are large",
    ),
    ("dropout", lambda given: given["train"] and given["p"], "in training mode, which draws random numbers"),
    ("logdet slogdet linalg_slogdet", _always, "whose translation forms the determinant, which can overflow"),
    ("argwhere nonzero", lambda given: not given["input"].ndim, "on a single number, which ONNX takes for a vector"),
    ("special_log_ndtr special_erfcx", _always, "whose translation loses the tails that it exists for"),
    ("pad", _crops_and_repeats, "to crop and to repeat edges at once, on which ONNX Runtime fails at some sizes"),
    (_FOURIER_TRANSFORMS, _of_integers, "of integers, whose size leaves an error where PyTorch has none"),
    (
        "conv_transpose1d conv_transpose2d conv_transpose3d convolution",
        _pads_past_the_stride,
        "with an output padding of a whole stride or more, which ONNX Runtime 1.24 gets wrong",
    ),
    ("logcumsumexp", _always, "whose translation loses all values that are far below the largest"),
    ("avg_pool2d avg_pool3d", lambda given: given["divisor_override"], "with a divisor, which the exporter ignores"),
    ("scaled_dot_product_attention", lambda given: given["dropout_p"], "with dropout, which draws random numbers"),
    (
        "batch_norm",
        lambda given: given["training"] and given["running_mean"] is not None,
        "in training mode, which the exporter ignores",
    ),
    (
        "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
        lambda given: (
            given["align_corners"] or any(given.get(key) for key in ("scale_factors", "scales_h", "scales_w"))
        ),
        "with a scale or aligned corners, where ONNX weighs the pixels otherwise",
    ),
    ("linspace logspace", _with_tensor_ends, "between tensors, whose length the exporter gets wrong"),
    ("multi_margin_loss multilabel_margin_loss", _always, "whose translation takes classes that PyTorch rejects"),
    (
        "native_batch_norm _native_batch_norm_legit native_group_norm native_layer_norm"
        " _scaled_dot_product_flash_attention_for_cpu",
        _always,
        "whose translation returns other statistics",
    ),
    ("logit special_logit", lambda given: (given["eps"] or 0) > 0.5, "with bounds that cross, where releases differ"),
    ("max_pool2d_with_indices_backward", _always, "whose translation differs where a window holds only padding"),
    ("_softmax_backward_data", _always, "whose translation differs on inf"),
)
_BY_NAME = {name: (applies, reason) for names, applies, reason in _REASONS for name in names.split()}


def refuse_unfaithful_operators(graph: Graph, _: ValueChecks) -> None:
    for node in graph.nodes:
        if (name := operator_name(node)) in _BY_NAME:
            applies, reason = _BY_NAME[name]
            if applies(_arguments(node)):
                raise AttemptFailedError(f"it uses `{name}` {reason}")


def _arguments(node: Node) -> Arguments:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda given: given.meta.get("val"))
    bound = normalize_function(node.target, args, kwargs, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    assert bound is not None
    return bound.kwargs
