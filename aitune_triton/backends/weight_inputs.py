"""Turns the weights of an ONNX graph into inputs, which its runner binds to the tensors that PyTorch holds.

Neither ONNX Runtime nor TensorRT can share a constant between graphs on a GPU, but both read an input where it lies.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from ..runtime.graphs.lent_weights import WEIGHT_INPUT, save_weight
from ..runtime.state.cells import MAX_COMPARED_ITEMS
from .onnx_files import MODEL_FILE, save_model

_DTYPES = {ir.DataType.FLOAT: torch.float32, ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16}
# A convolution, or a quantised layer, needs its weight when it is compiled.
_READERS = {"MatMul", "Gemm", "FusedMatMul", "FusedGemm", "Attention", "Gather", "Transpose"}


def take_weights_as_inputs(source: Path, folder: Path, device: str) -> Path:
    """Writes the graph into `folder`, with the matrices of its linear layers and tables in files beside it."""
    model = ir.load(source)
    graph, inputs = model.graph, dict[str, ir.Value]()
    for value in [value for value in graph.initializers.values() if _is_weight(value)]:
        # The exporter has transposed a linear layer's weight. Only in PyTorch's own layout can it be borrowed.
        is_transposed = all(use.node.op_type == "MatMul" and use.idx == 1 for use in value.uses())
        weight = _as_tensor(value).to(device)
        weight = weight.T.contiguous() if is_transposed else weight
        name = WEIGHT_INPUT + save_weight(weight, folder / MODEL_FILE)
        if name not in inputs:
            inputs[name] = ir.Value(name=name, type=value.type, shape=ir.Shape(weight.shape))
            graph.inputs.append(inputs[name])
        for node, place in list(value.uses()):
            node.replace_input_with(
                place, _transposed_for(node, inputs[name], value) if is_transposed else inputs[name]
            )
        del graph.initializers[str(value.name)]
    return save_model(model, folder)


def _is_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or value.is_graph_input() or value.is_graph_output():
        return False
    is_matrix = tensor.dtype in _DTYPES and tensor.shape.rank() == 2 and tensor.size > MAX_COMPARED_ITEMS
    return is_matrix and all(use.node.op_type in _READERS for use in value.uses())


def _as_tensor(value: ir.Value) -> torch.Tensor:
    tensor = value.const_value
    assert tensor is not None
    as_bytes = torch.from_numpy(np.frombuffer(tensor.tobytes(), np.uint8).copy())
    return as_bytes.view(_DTYPES[tensor.dtype]).view(tensor.shape.numpy())


def _transposed_for(product: ir.Node, weight: ir.Value, replaced: ir.Value) -> ir.Value:
    """Puts a transpose right before a product, where the backends make one kernel of the two."""
    assert product.graph is not None
    transpose = ir.node("Transpose", [weight], {"perm": [1, 0]}, name=f"{product.outputs[0].name}/transpose")
    (transposed,) = transpose.outputs
    transposed.name, transposed.type, transposed.shape = f"{transpose.name}d", replaced.type, replaced.shape
    product.graph.insert_before(product, transpose)
    return transposed
