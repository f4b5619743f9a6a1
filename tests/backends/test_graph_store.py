import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from aitune_triton.backends.graph_store import (
    copy_graphs,
    is_stored,
    place_of_copy,
    save_alone,
    size_with_weights,
    store_model,
)
from aitune_triton.backends.onnx_files import save_model
from aitune_triton.runtime.graphs.onnx_session import open_session

WIDTH = 600
MATRIX = np.random.default_rng(0).random((WIDTH, WIDTH), np.float32)
ROW = np.ones((1, WIDTH), np.float32)


def product_in_parts(matrix, bias):
    """It splits its result by a list of sizes that is larger than a page."""
    parts = [f"part{number}" for number in range(WIDTH)]
    nodes = [
        helper.make_node("MatMul", ["x", "matrix"], ["product"]),
        helper.make_node("Split", ["product", "sizes"], parts, axis=1),
        helper.make_node("Concat", parts, ["whole"], axis=1),
        helper.make_node("Add", ["whole", "bias"], ["y"]),
    ]
    arrays = {"matrix": matrix, "sizes": np.ones(WIDTH, np.int64), "bias": np.float32(bias)}
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, WIDTH]) for name in "xy")
    graph = helper.make_graph(nodes, "graph", [x], [y], [numpy_helper.from_array(a, n) for n, a in arrays.items()])
    return ir.from_proto(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]))


def assert_computes(path, matrix, bias):
    np.testing.assert_allclose(open_session(path).run(None, {"x": ROW})[0], ROW @ matrix + bias, rtol=1e-5)


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def graphs(tmp_path):
    """Two that have the same matrix, behind one that has another."""
    parts = ((-MATRIX, 0), (MATRIX, 1), (MATRIX, 2))
    return [store_model(product_in_parts(*each), tmp_path / "store") for each in parts]


def test_graphs_and_their_rewrites_hold_equal_weights_once(graphs, tmp_path):
    rewritten = store_model(ir.load(graphs[2]), tmp_path / "store")

    assert bytes_in(tmp_path / "store") < 2.2 * MATRIX.nbytes
    assert MATRIX.nbytes < size_with_weights(rewritten) < 1.1 * MATRIX.nbytes
    for path, parts in zip([*graphs, rewritten], ((-MATRIX, 0), (MATRIX, 1), (MATRIX, 2), (MATRIX, 2)), strict=True):
        assert_computes(path, *parts)


def test_copies_share_their_weights_and_take_no_others_along(graphs, tmp_path):
    wanted = [*graphs[1:], save_model(product_in_parts(2 * MATRIX, 3), tmp_path / "own")]
    copies = [tmp_path / "copies" / place_of_copy(graph, number) for number, graph in enumerate(wanted)]
    copy_graphs(wanted, tmp_path / "copies")
    (tmp_path / "store").rename(tmp_path / "gone")

    assert list(map(is_stored, copies)) == [True, True, False]
    assert bytes_in(tmp_path / "copies") < 2.2 * MATRIX.nbytes
    for copy, parts in zip(copies, ((MATRIX, 1), (MATRIX, 2), (2 * MATRIX, 3)), strict=True):
        assert_computes(copy, *parts)


def test_a_graph_that_is_saved_alone_needs_no_other_file(graphs, tmp_path):
    save_alone(graphs[1], tmp_path / "alone")

    (file,) = (tmp_path / "alone").iterdir()
    assert_computes(file, MATRIX, 1)


def test_a_graph_brings_its_weights_from_another_store(graphs, tmp_path):
    moved = store_model(ir.load(graphs[1]), tmp_path / "other")
    (tmp_path / "store").rename(tmp_path / "gone")

    assert_computes(moved, MATRIX, 1)
