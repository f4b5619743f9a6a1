"""Makes a recorded call again, in PyTorch or through a graph, and compares all that the caller could see."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..backends.target import Target
from ..checks.comparison import Difference, compare
from ..errors import AttemptFailedError, summarize
from ..records.capture import CallGroup, RecordedCall
from ..records.tolerance import Tolerance
from ..records.tuning import GraphFile, TunedModule
from ..runtime.graphs.guard import Guard, Runner, chain
from ..runtime.graphs.index_guard import guarding_probes
from ..runtime.graphs.proxy import Route
from ..runtime.specs import Node
from ..runtime.values.calls import Binder, flatten_call, rebuild_call
from ..runtime.values.class_names import ClassTable
from ..runtime.values.signatures import signature_of
from ..runtime.values.tree import Flattener
from ..runtime.values.wire import Array, Arrays

Function = Callable[[Mapping[str, Any]], Any]

_MAX_KEPT_BYTES = 128 << 20


def as_array(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def open_file(file: GraphFile, target: Target) -> Runner:
    """Opens a compiled graph in this process, and returns its runner.

    What the backend raises, now or in a call, ends the attempt. An error anywhere else is ours, and ends the build.
    """
    with _failing_the_attempt():
        runner = target.backend(file.backend).open_runner(file.in_process, target.device)
    return _failing_the_attempt()(runner)


def open_routes(tuned: TunedModule, target: Target) -> list[Route]:
    return [(graph.contract, chain([open_file(file, target) for file in graph.files])) for graph in tuned.graphs]


@contextlib.contextmanager
def _failing_the_attempt() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AttemptFailedError(summarize(error)) from error


class Replayer:
    """Calls one module. If `sees_arguments`, what a call writes to its arguments counts as part of its result."""

    def __init__(self, module: torch.nn.Module, classes: ClassTable, sees_arguments: bool) -> None:
        self._module = module
        self._binder = Binder(signature_of(module.forward))
        self._classes = classes
        self._sees_arguments = sees_arguments
        self._answers: dict[object, tuple[list[Node], Arrays]] = {}
        self._room = _MAX_KEPT_BYTES

    def arguments(self, group: CallGroup, call: RecordedCall) -> dict[str, Any]:
        """Returns a fresh copy of a call's arguments, and puts the module in the state for that call."""
        group.enter_state()
        return rebuild_call(group.signature, call.tensors(), call.numbers, self._classes)

    def in_pytorch(self, arguments: Mapping[str, Any]) -> Any:
        with guarding_probes():
            return self.at_full_speed(arguments)

    def at_full_speed(self, arguments: Mapping[str, Any]) -> Any:
        """Runs a call in PyTorch without the guard on indices. It is for a call that PyTorch has answered before."""
        with torch.no_grad():
            return self._binder.call(self._module.forward, arguments)

    def through(self, guard: Guard, runner: Runner) -> Function:
        def run(arguments: Mapping[str, Any]) -> Any:
            parts = flatten_call(arguments, self._classes).parts
            return guard.finish(parts, runner(guard.feed(parts)))

        return run

    def difference(
        self, group: CallGroup, call: RecordedCall, graph: Function, tolerance: Tolerance | None
    ) -> Difference:
        structure, expected = self._pytorchs_answer(group, call)
        graph_structure, actual = self._observe(graph, group, call)
        if structure != graph_structure:
            return Difference(0, "the result has another structure than PyTorch's")
        return compare(expected, actual, tolerance, inner=True)

    def _pytorchs_answer(self, group: CallGroup, call: RecordedCall) -> tuple[list[Node], Arrays]:
        """Computes it once for all candidates, as far as there is room to keep it."""
        if (key := (call, group.enter_state)) in self._answers:
            return self._answers[key]
        structure, arrays = self._observe(self.in_pytorch, group, call)
        if (size := sum(array.nbytes for array in arrays.values())) <= self._room:
            self._room -= size
            self._answers[key] = structure, {name: array.copy() for name, array in arrays.items()}
        return structure, arrays

    def _observe(self, function: Function, group: CallGroup, call: RecordedCall) -> tuple[list[Node], Arrays]:
        arguments = self.arguments(group, call)
        seen = {"result": function(arguments)} | {
            f"argument {n}": v for n, v in arguments.items() if self._sees_arguments
        }
        parts = Flattener(self._classes, share_tensors=False)
        structure = [parts.visit(value, name) for name, value in seen.items()]
        structure += [(str(tensor.dtype), str(tensor.device)) for tensor in parts.tensors]
        arrays = dict(zip(parts.tensor_paths, map(as_array, parts.tensors), strict=True))
        return structure, arrays | dict(zip(parts.number_paths, map(np.array, parts.numbers), strict=True))
