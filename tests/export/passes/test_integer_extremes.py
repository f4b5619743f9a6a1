import onnx
import pytest
import torch
from torch import tensor

from benchmarks.operators.path import Exported

# They are right in the ONNX Runtime that the tests have, and wrong in that of Triton's image.
MISCOMPARING = {"Min", "Max", "Clip", "Sign", "Relu", "ReduceMin", "ReduceMax"}
FUNCTIONS = {
    "clamp": lambda x: (x.clamp(-3, 7), x.clamp(min=0), x.clamp(max=x[:1]), x.clamp(5, 2), torch.relu(x)),
    "clamp to a size": lambda x: x.clamp(max=x.shape[1] - 1),
    "bounds of two dtypes": lambda x: x[0, 1].clamp(x[0].int() * 0, x[1]),
    "of two": lambda x: (torch.maximum(x, x.flip(1)), torch.min(x, x.int()), x.sign()),
    "of all": lambda x: (x.max(), x.min(), x.amax((0, 1), keepdim=True)),
    "along an axis": lambda x: (*x.max(1), *x.min(0, keepdim=True), x.amin(-1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_integers_past_32_bits_are_only_ever_compared(name):
    x = tensor([[1, 3_000_000_000, -2, 0], [-3_000_000_000, -1, 2**62, 2**62]])
    graph = Exported(FUNCTIONS[name], torch.ones(2, 3, dtype=torch.int64), open_axes=[(0, 1)])
    torch.testing.assert_close(graph(x), FUNCTIONS[name](x))
    assert not MISCOMPARING & {node.op_type for node in onnx.load_from_string(graph.file_bytes).graph.node}
