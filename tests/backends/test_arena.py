import onnx
import psutil
import torch

from aitune_triton.runtime.graphs.onnx_runner import OnnxRunner

GRAPH = """
<ir_version: 10, opset_import: ["" : 18]>
g (float[n] x) => (float[1] y) {
    times = Constant<value_ints = [4]>()
    tiled = Tile(x, times)
    y = ReduceMax(tiled)
}
"""


def test_the_memory_of_a_large_call_is_given_back(tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH), tmp_path / "model.onnx")
    runner, large = OnnxRunner(tmp_path / "model.onnx"), torch.ones(10 << 20)
    runner({"x": torch.ones(1)})
    before = psutil.Process().memory_info().rss
    for calls in ([large], [large, large, large[:1]]):
        assert [runner({"x": x})["y"].item() for x in calls] == [1] * len(calls)
        assert psutil.Process().memory_info().rss - before < large.nbytes
