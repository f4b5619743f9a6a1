"""Fuses attention, normalisation and activations into ONNX Runtime's own operators."""

from pathlib import Path

import onnx

from ...runtime.specs import CACHE_RETURNED, CACHE_ROOM, RESULTS_FROM
from ..conversion import ConversionJob
from ..graph_store import size_with_weights
from ..onnx_files import all_nodes, read_structure, save_model

_LEAST_BYTES = 4 << 20


def is_worth_fusing(path: Path) -> bool:
    """Tells whether a graph is a transformer, and not so small that nothing could be gained."""
    if size_with_weights(path) < _LEAST_BYTES:
        return False
    operators = {node.op_type for node in all_nodes(read_structure(path).graph)}
    return {"Softmax", "LayerNormalization"} <= operators


def fuse(job: ConversionJob) -> Path:
    from onnxscript import ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model = ir.from_proto(onnx.load(job.source))
    # The optimiser would turn an input that has a default into a constant.
    optional = [value for value in model.graph.inputs if value.name in (CACHE_ROOM, CACHE_RETURNED, RESULTS_FROM)]
    defaults = [value.const_value for value in optional]
    for value in optional:
        model.graph.initializers.pop(str(value.name)).const_value = None
    model, _ = optimize_for_ort(model)
    for value, default in zip(optional, defaults, strict=True):
        value.const_value = default
        model.graph.register_initializer(value)
    return save_model(model, job.folder)
