import onnx_ir as ir

from aitune_triton.export.cutting import cut
from aitune_triton.runtime.graphs.guard import CHECKS_HOLD

TAPS = [("first", ["tap0"]), ("second", ["tap1"])]
MODEL = f"""
<ir_version: 10, opset_import: ["" : 20]>
both (float[N] x, float[N] bias, bool[N] ones) => (float[N] y, float[N] tap0, float[N] tap1, bool[N] {CHECKS_HOLD})
<bool[N] good>
{{
    inner = Sqrt(x)
    good = Equal(inner, inner)
    a = Relu(inner)
    tap0 = Identity(a)
    between = Add(a, bias)
    y = Tanh(between)
    tap1 = Identity(y)
    {CHECKS_HOLD} = And(ones, good)
}}
"""


def steps(outputs):
    return {path: part.graph for path, part in cut(ir.from_onnx_text(MODEL), TAPS, outputs)}


def operators(graph):
    return [node.op_type for node in graph]


def test_what_lies_between_two_modules_goes_to_the_step_that_reads_it():
    first, second = steps(["y"]).values()
    assert (operators(first), operators(second)) == (["Sqrt", "Relu"], ["Add", "Tanh"])
    assert [[value.name for value in graph.inputs] for graph in (first, second)] == [["x"], ["bias", "a"]]


def test_a_step_that_nothing_needs_is_left_out():
    assert list(steps(["tap0"])) == ["first"]


def test_a_check_is_made_in_the_step_that_computes_what_it_reads():
    first, second = steps(["y", CHECKS_HOLD]).values()
    assert (operators(first), operators(second)) == (["Sqrt", "Equal", "Relu"], ["Add", "Tanh", "And"])
