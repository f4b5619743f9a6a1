"""Rewrites a graph to take a matrix transposed, as PyTorch keeps the weight of a linear layer."""

import collections

import onnx

from ...runtime.values.onnx_graphs import all_graphs
from ..weight_store import PACKED_PREFIX

_MICROSOFT = "com.microsoft"
_PRODUCTS = {("", "MatMul"), ("", "Gemm"), (_MICROSOFT, "FusedMatMul"), (_MICROSOFT, "FusedGemm")}


class Transposer:
    """Changes the readers of initializers, whose bytes the caller then replaces with the transposed ones."""

    def __init__(self, model: onnx.ModelProto, is_packed: bool) -> None:
        self._model = model
        self._is_packed = is_packed
        self._own = {tensor.name for tensor in model.graph.initializer}
        self._readers: dict[str, list[onnx.NodeProto]] = collections.defaultdict(list)
        for graph in all_graphs(model.graph):
            self._own -= {value.name for value in (*graph.input, *graph.output)}
            for node in graph.node:
                for name in node.input:
                    self._readers[name].append(node)

    def can_transpose(self, tensor: onnx.TensorProto) -> bool:
        if len(tensor.dims) != 2 or tensor.name not in self._own:
            return False
        if not self._is_packed:
            return True
        readers = self._readers[tensor.name]
        return tensor.data_type == onnx.TensorProto.FLOAT and all(_multiplies_by(tensor.name, n) for n in readers)

    def transpose(self, tensor: onnx.TensorProto) -> None:
        tensor.dims[:] = tensor.dims[::-1]
        if self._is_packed:
            self._multiply_by_transposed(tensor)
        else:  # ONNX Runtime folds this while it loads, and then has the graph as it was.
            name, tensor.name = tensor.name, f"{tensor.name}/transposed"
            self._model.graph.node.insert(0, onnx.helper.make_node("Transpose", [tensor.name], [name], perm=[1, 0]))

    def _multiply_by_transposed(self, tensor: onnx.TensorProto) -> None:
        """Tells each product to transpose. Either way it packs the same bytes, which a folded transpose would lose."""
        for node in self._readers[tensor.name]:
            if node.op_type == "MatMul":
                node.op_type, node.domain = "FusedMatMul", _MICROSOFT
            flag = next((attribute for attribute in node.attribute if attribute.name == "transB"), None)
            flag = flag or node.attribute.add(name="transB", type=onnx.AttributeProto.INT, i=0)
            flag.i = int(not flag.i)
        for entry in tensor.external_data:
            if entry.key.startswith(PACKED_PREFIX) and entry.value.startswith("MatMul+"):  # A key names its operator.
                entry.value = f"Fused{entry.value}"
        if all(entry.domain != _MICROSOFT for entry in self._model.opset_import):
            self._model.opset_import.add(domain=_MICROSOFT, version=1)
        for graph in all_graphs(self._model.graph):
            for value in [value for value in graph.value_info if value.name == tensor.name]:
                graph.value_info.remove(value)


def _multiplies_by(name: str, node: onnx.NodeProto) -> bool:
    is_second = [place for place, given in enumerate(node.input) if given == name] == [1]
    moves_batches = any(attribute.name.startswith("transBatch") and attribute.i for attribute in node.attribute)
    return (node.domain, node.op_type) in _PRODUCTS and is_second and not moves_batches
