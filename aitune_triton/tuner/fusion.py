"""Fuses attention, normalisation and activations into ONNX Runtime's own operators."""

from pathlib import Path

import onnx

from .onnx_files import all_nodes, save_model

OLDEST_RELEASE = "25.08"
"""Earlier ones lack inputs of MultiHeadAttention that the fusions use."""
_LEAST_BYTES = 4 << 20


def is_worth_fusing(path: Path) -> bool:
    """A transformer, and not so small that nothing could be gained."""
    if sum(file.stat().st_size for file in path.parent.iterdir()) < _LEAST_BYTES:
        return False
    operators = {node.op_type for node in all_nodes(onnx.load(path, load_external_data=False).graph)}
    return {"Softmax", "LayerNormalization"} <= operators


def fuse(source: Path, folder: Path) -> Path:
    from onnxscript import ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model, _ = optimize_for_ort(ir.from_proto(onnx.load(source)))
    return save_model(ir.to_proto(model), folder)
