"""Traces with fake CUDA tensors, and runs the graph on the CPU. Such tensors hold no values, so weights are inputs.

A CPU build of PyTorch cannot subscript or copy them, or run fused attention on them.
"""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from aitune_triton.export.flat_module import Variables
from aitune_triton.export.onnx_export import write_onnx
from aitune_triton.export.passes.index_checks import add_index_checks
from aitune_triton.export.passes.value_checks import ValueChecks
from aitune_triton.export.trace import trace_module
from aitune_triton.records.capture import CallGroup, RecordedCall
from aitune_triton.runtime.graphs.guard import input_name
from aitune_triton.runtime.graphs.onnx_runner import OnnxRunner
from aitune_triton.runtime.values.calls import flatten_call
from aitune_triton.runtime.values.class_names import ClassTable


class Attention(torch.nn.Module):
    def forward(self, ids, table):
        x = functional.embedding(ids, table).unsqueeze(1)
        seen = (x @ x.mT).masked_fill((ids == 0).unsqueeze(1).unsqueeze(1), -1e4).softmax(-1) @ x
        return functional.layer_norm(functional.gelu(seen), [8]).mean(2) / ids.shape[1]


class Convolution(torch.nn.Module):
    def forward(self, image, kernel):
        return functional.max_pool2d(functional.conv2d(image, kernel).relu(), 2).mean((2, 3)).softmax(1)


CASES = {
    "attention": (Attention(), {"ids": torch.randint(9, (3, 5)), "table": torch.randn(10, 8)}),
    "convolution": (Convolution(), {"image": torch.randn(2, 3, 8, 8), "kernel": torch.randn(4, 3, 3, 3)}),
}


@pytest.mark.parametrize(("module", "arguments"), CASES.values(), ids=CASES)
def test_a_trace_on_the_second_gpu_becomes_a_right_graph(module, arguments, tmp_path, monkeypatch):
    with FakeTensorMode():
        fakes = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda:1") for tensor in arguments.values()]
    monkeypatch.setattr(RecordedCall, "tensors", lambda _: fakes)
    # The check of the indices is decomposed into `~`. Unlike the function, that operator first selects the device.
    monkeypatch.setattr(torch.Tensor, "__invert__", lambda tensor: torch.bitwise_not(tensor))
    structure, tensors, numbers = flatten_call(arguments, ClassTable()).signature
    signature = (structure, tuple((dtype, "cuda", rank) for dtype, _, rank in tensors), numbers)
    call = RecordedCall(tmp_path, tuple(tuple(fake.shape) for fake in fakes), (), 2, True, True, "sample 1", 1)
    group = CallGroup(signature, tuple(arguments), (), (call,))
    trace = trace_module(module, group, call, Variables([(0, 0)], {}, ()), ClassTable())
    ((name, _, device),) = trace.outcome.outputs
    (piece,) = write_onnx(trace, module, "", tmp_path).pieces
    answer = OnnxRunner(piece.path)({input_name(key): tensor for key, tensor in arguments.items()})
    assert device == "cuda:1"
    torch.testing.assert_close(answer[name], module(**arguments), rtol=1e-3, atol=1e-4)


def test_a_graph_on_a_gpu_checks_an_input_that_it_uses_as_an_index():
    """The guard does not, as that would take a wait."""
    graph, mode = torch.fx.Graph(), FakeTensorMode()
    ids, table = graph.placeholder("ids"), graph.placeholder("table")
    rows = graph.call_function(torch.ops.aten.embedding.default, (table, ids))
    flags = graph.call_function(torch.ops.aten.ones.default, ([3],))
    graph.output((rows, flags))
    with mode:
        for node, shape, dtype in ((ids, [3], torch.int64), (table, [10, 2], torch.float32), (flags, [3], torch.bool)):
            node.meta["val"] = torch.empty(shape, dtype=dtype, device="cuda:0")
    checks = ValueChecks(graph, {ids: "ids"})
    assert add_index_checks(graph, checks) == {0: 10}
    assert list(checks.messages) == ["the values of 'ids' lead to an index past the end of a table of length 10"]
    assert rows.args[1] is not ids


def test_checks_on_two_devices_join_in_one_flag():
    """As those of `x[torch.arange(n), i]` do, whose row numbers are on the CPU."""
    graph, mode = torch.fx.Graph(), FakeTensorMode()
    with mode:
        fakes = [torch.ones(3, dtype=torch.bool, device=device) for device in ("cuda:0", "cpu")]
    on_gpu, on_cpu = graph.placeholder("on_gpu"), graph.placeholder("on_cpu")
    flags = graph.call_function(torch.ops.aten.clone.default, (on_gpu,))
    on_gpu.meta["val"], on_cpu.meta["val"], flags.meta["val"] = *fakes, fakes[0]
    graph.output((flags,))
    ValueChecks(graph).require(on_cpu, (3,), "a row is out of range")
    with mode:
        (joined,) = torch.fx.GraphModule(torch.nn.Module(), graph)(*fakes)
    assert str(joined.device) == "cuda:0"
