"""A decode step that reads its cache in place gives what the exported graph gives."""

import onnx
import pytest
import torch

from aitune_triton.backends.conversion import ConversionJob
from aitune_triton.backends.onnxruntime.fusion import fuse
from aitune_triton.backends.onnxruntime.long_sequences import rewrite_for_long_sequences
from aitune_triton.runtime.graphs.onnx_runner import OnnxRunner

STEP = """
<ir_version: 9, opset_import: ["": 18]>
step (float[rows, 1, 2] new, float[rows, length, 2] cache) => (float[rows, 1, 2] mixed, float[rows, more, 2] longer) {
    longer = Concat<axis = 1>(cache, new)
    keys = Transpose<perm = [0, 2, 1]>(longer)
    scores = MatMul(new, keys)
    weights = Softmax<axis = -1>(scores)
    mixed = MatMul(weights, longer)
}
"""


@pytest.mark.parametrize("is_fused", [False, True])
def test_steps_append_in_place(tmp_path, is_fused):
    onnx.save(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(STEP)), source := tmp_path / "step.onnx")
    path = rewrite_for_long_sequences(source, tmp_path / "long", False, ["longer"])
    exported, in_place = OnnxRunner(source), OnnxRunner(fuse(ConversionJob(path, tmp_path, [])) if is_fused else path)
    caches = [torch.randn(2, 3, 2)]
    for _ in range(4):
        feed = {"new": torch.randn(2, 1, 2), "cache": caches[-1]}
        outputs = in_place(feed)
        torch.testing.assert_close(outputs, exported(feed))
        caches.append(outputs["longer"])
    assert caches[1].data_ptr() == caches[-1].data_ptr()
