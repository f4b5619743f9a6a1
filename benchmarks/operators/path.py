"""The product's path from a module to a guarded graph, without the rest of a build."""

import inspect
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from aitune_triton.export.faithful_operators import operators_in
from aitune_triton.export.flat_module import Variables
from aitune_triton.export.onnx_export import write_onnx
from aitune_triton.export.trace import trace_module
from aitune_triton.records.capture import CallGroup, RecordedCall
from aitune_triton.runtime.graphs.guard import Guard
from aitune_triton.runtime.graphs.onnx_runner import OnnxRunner
from aitune_triton.runtime.values.calls import Binder, flatten_call
from aitune_triton.runtime.values.class_names import ClassTable
from aitune_triton.tuning.exported_graph import open_contract
from aitune_triton.tuning.sizes import equal_axes


def _in_openvino(path, device):
    from aitune_triton.backends.openvino.compiler import translate  # A machine with a GPU may not have OpenVINO.
    from aitune_triton.backends.openvino.faithful_graphs import require_faithful
    from aitune_triton.backends.openvino.runner import OpenVinoRunner

    require_faithful(path)
    translate(path, path.with_suffix(".xml"))
    return OpenVinoRunner(path.with_suffix(".xml"), device, threads=1)


RUNNERS = {"onnxruntime": lambda path, device: OnnxRunner(path, device, threads=1), "openvino": _in_openvino}


class Function(torch.nn.Module):
    """A function of tensors, as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function  # A layer becomes a child, with its weights.

    def forward(self, *x):
        return self.function(*x)


class Exported:
    """Answers as a served graph does, and raises `UnprovenError` where that declines.

    `open_axes` are pairs of an argument's place and an axis. Those of equal size are taken to stay equal.
    Outputs may hold NaN and inf, as they may once a recorded call had them: that is the guard at its most lenient.
    """

    backend = "onnxruntime"
    device = "cpu"

    def __init__(self, function, *example, open_axes=()):
        module = Function(function).eval()
        self._binder, self._classes = Binder(inspect.signature(module.forward)), ClassTable()
        flat = self._flatten(example)
        with tempfile.TemporaryDirectory() as folder:
            torch.save(flat.parts.tensors, file := Path(folder, "call.pt"))
            call = RecordedCall(file, tuple(tuple(t.shape) for t in example), (), 1, True, True, "the example", 1)
            group = CallGroup(flat.signature, tuple(flat.parts.tensor_paths), (), (call,))
            variables = Variables(tuple(open_axes), equal_axes(open_axes, [call.sizes]), ())
            trace = trace_module(module, group, call, variables, self._classes)
            self.operators = operators_in(trace.program)
            source = write_onnx(trace, module, "model", Path(folder))
            self.file_bytes = source.pieces[0].path.read_bytes()
            self._runner = RUNNERS[self.backend](source.pieces[0].path, self.device)
        contract = open_contract(trace, group, [call], variables, [condition.text for condition in trace.conditions()])
        self.guard = Guard(replace(contract, may_be_infinite=tuple(name for name, _, _ in trace.outcome.outputs)))
        self.checks, self.notes = trace.checks, source.notes

    def __call__(self, *tensors):
        call = self._flatten(tensors).parts
        return self.guard.finish(call, self._runner(self.guard.feed(call)))

    def _flatten(self, tensors):
        return flatten_call(self._binder.canonical([tensor.clone() for tensor in tensors], {}), self._classes)
