"""Only an RMS norm over the last axis becomes one node, and it gives what its seven nodes give."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from aitune_triton.backends.onnxruntime.rms_norm import fuse_rms_norms

NORM = """
<ir_version: 9, opset_import: ["": 18]>
norm (float[rows, 3, 3] x, float[rows, 3, 3] other) => (float[rows, 3, 3] y)
<float[3] weight = {0.5, -2, 3}, float[3, 1] column = {0.5, -2, 3}, float two = {2}, float four = {4},
 float[1] epsilon = {0.25}, float[3] epsilons = {0.25, 1, 2}, int64[1] last = {-1}, int64[1] middle = {1}> {
    squares = Pow(x, two)
    mean = ReduceMean(squares, last)
    total = Add(mean, epsilon)
    root = Sqrt(total)
    factor = Reciprocal(root)
    normed = Mul(x, factor)
    y = Mul(weight, normed)
}
"""


@pytest.mark.parametrize(
    ("old", "new", "is_fused"),
    [
        ("", "", True),
        ("(weight, normed)", "(normed, weight)", True),
        ("(weight, normed)", "(column, normed)", False),
        ("(squares, last)", "(squares, middle)", False),
        ("(x, two)", "(x, four)", False),
        ("(x, factor)", "(other, factor)", False),
        ("(mean, epsilon)", "(mean, epsilons)", False),
    ],
)
def test_a_norm_is_fused_only_where_that_gives_the_same(old, new, is_fused):
    plain = onnx.shape_inference.infer_shapes(onnx.parser.parse_model(NORM.replace(old, new)))
    model = ir.from_proto(plain)
    fuse_rms_norms(model.graph)
    assert (model.graph.outputs[0].producer().op_type == "SimplifiedLayerNormalization") == is_fused
    feed = dict(zip(("x", "other"), np.random.default_rng(0).normal(size=(2, 2, 3, 3)).astype("f"), strict=True))
    expected, actual = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, feed) for each in (plain, ir.to_proto(model))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
