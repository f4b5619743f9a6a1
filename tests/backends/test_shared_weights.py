import re

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from aitune_triton.backends.onnx_files import read_structure, save_model
from aitune_triton.backends.onnxruntime.packing import pack_into
from aitune_triton.backends.onnxruntime.shared_weights import write_with_shared_weights
from aitune_triton.backends.weight_store import PACKED_PREFIX, external_tensors
from aitune_triton.runtime.graphs.onnx_session import open_session

SHAPES = {"table": (512, 256), "up": (384, 256), "down": (256, 384)}
WEIGHTS = {name: torch.randn(shape, generator=torch.Generator().manual_seed(0)) for name, shape in SHAPES.items()}
WEIGHTS["down"] += 1
SIZE = sum(weight.nbytes for weight in WEIGHTS.values())
IDS = np.array([[3, 500, 7]])


def write_graph(folder, own_bias):
    """A language model in small: its head is tied to its table, and it has one weight that PyTorch has not."""
    arrays = {f"{name}.T": weight.numpy().T.copy() for name, weight in WEIGHTS.items()}
    arrays |= {"table": WEIGHTS["table"].numpy(), "bias": np.full((3, 512), own_bias, np.float32)}
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["a"]),
        helper.make_node("MatMul", ["a", "up.T"], ["b"]),
        helper.make_node("MatMul", ["b", "down.T"], ["c"]),
        helper.make_node("MatMul", ["c", "table.T"], ["d"]),
        helper.make_node("Sub", ["d", "bias"], ["logits"]),
    ]
    ids = helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, ["rows", 3])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["rows", 3, 512])
    graph = helper.make_graph(nodes, "lm", [ids], [logits], [numpy_helper.from_array(a, n) for n, a in arrays.items()])
    return save_model(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]), folder)


def packed_offsets(path):
    entries = [entry for tensor in external_tensors(read_structure(path)) for entry in tensor.external_data]
    return [int(re.search(r"\|(\d+);", entry.value)[1]) for entry in entries if entry.key.startswith(PACKED_PREFIX)]


def answer(path):
    return open_session(path).run(None, {"ids": IDS})


@pytest.mark.parametrize(("packs", "from_the_store", "copies"), [(True, False, 2), (True, True, 2), (False, False, 1)])
def test_graphs_read_the_saved_model(tmp_path, packs, from_the_store, copies):
    sources = {f"{bias}.onnx": write_graph(tmp_path / str(bias), bias) for bias in (1, 2)}
    graphs = {n: pack_into(path, tmp_path / "store")[0] if from_the_store else path for n, path in sources.items()}
    saved = tmp_path / "weights" / "model.pt"
    saved.parent.mkdir()
    torch.save(WEIGHTS, saved)

    write_with_shared_weights(graphs, saved, packs)

    assert sum(file.stat().st_size for file in saved.parent.iterdir()) < (copies + 0.1) * SIZE
    torch.testing.assert_close(torch.load(saved, mmap=True), WEIGHTS)
    for name, source in sources.items():
        np.testing.assert_array_equal(answer(saved.with_name(name)), answer(source))
    graph, intact = saved.with_name("1.onnx"), saved.read_bytes()
    assert len(packed_offsets(graph)) == 3 * packs
    for offset in packed_offsets(graph):  # A session that did not find them would pack a copy of its own, in silence.
        saved.write_bytes(intact[:offset] + bytes(64) + intact[offset + 64 :])
        with pytest.raises(Fail, match="pre-packed weights"):
            answer(graph)


def test_a_packed_graph_may_have_weights_in_its_branches(tmp_path):
    def branch(name, weight):
        product = helper.make_node("MatMul", ["x", f"{name}.weight"], [name])
        result = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        return helper.make_graph([product], name, [], [result], [numpy_helper.from_array(weight, f"{name}.weight")])

    same = np.eye(64, dtype="f")
    choice = helper.make_node("If", ["flag"], ["y"], then_branch=branch("a", same), else_branch=branch("b", -same))
    flag = helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, [])
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 64]) for name in "xy")
    graph = helper.make_graph([choice], "choice", [flag, x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])

    packed, _ = pack_into(save_model(model, tmp_path / "source"), tmp_path / "store")

    (made,) = open_session(packed).run(None, {"flag": np.array(False), "x": np.ones((1, 64), "f")})
    assert (made == -1).all()
