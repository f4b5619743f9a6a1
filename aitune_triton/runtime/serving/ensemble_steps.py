"""The first and last steps of an ensemble. Besides the user's functions, they hold the graphs to their contract."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from ..dispatch.guard import Guard, UnprovenError
from ..dispatch.module_state import CHANGED_STATE, FrozenState, count_writes_through_data
from ..dispatch.run_step import RunStep
from ..pipeline import Pipeline
from ..specs import ROWS, Serving
from ..values.calls import flatten_call
from ..values.leaves import result_arrays
from ..values.tree import Flattener
from ..values.wire import count_rows, request_from_wire, response_to_wire
from .exchange import read_request, respond
from .remote_graph import receive_ports, send_ports


class _Step:
    def __init__(self, pipeline: Pipeline, serving: Serving, folder: Path) -> None:
        assert serving.middle is not None
        self._pipeline = pipeline
        self._interface = serving.interface
        (self._middle,) = serving.middle.steps
        self._guard = Guard(serving.middle.contract)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        responses = []
        for request in requests:
            try:
                with torch.no_grad():
                    responses.append(self._answer(request))
            except Exception as error:
                responses.append(respond(error))
        return responses

    def _answer(self, request: Any) -> Any:
        raise NotImplementedError


class Preprocess(_Step):
    """Turns a request into the inputs of the first graph."""

    def __init__(self, pipeline: Pipeline, serving: Serving, folder: Path) -> None:
        super().__init__(pipeline, serving, folder)
        count_writes_through_data()
        self._state = FrozenState(RunStep(pipeline), self._guard.contract.reads)
        self._is_first = True

    def _answer(self, request: Any) -> Any:
        pipeline = self._pipeline
        arrays = request_from_wire(read_request(request), self._interface)
        inputs = pipeline.preprocess(pipeline.arguments(arrays, self._interface))
        if self._is_first and self._state.has_changed():
            pipeline.run(copy.deepcopy(inputs))  # What a first call sets up, the traced model had too.
        self._is_first = False
        call = flatten_call(pipeline.run_binder.call(self._canonical, inputs), pipeline.classes)
        if call.signature != self._guard.contract.signature:
            raise UnprovenError(
                f"the inputs {call.parts.tensor_paths} are empty, or differ from the samples' in structure or dtype"
            )
        if self._state.has_changed():
            raise UnprovenError(f"{CHANGED_STATE}; build with --layout glue")
        feed = self._guard.feed(call.parts) | {ROWS.name: torch.zeros(count_rows(arrays), dtype=torch.uint8)}
        return pb_utils.InferenceResponse(
            send_ports((*self._middle.inputs, ROWS), feed, self._middle.max_batch_size > 0)
        )

    def _canonical(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._pipeline.run_binder.canonical(args, kwargs)


class Postprocess(_Step):
    def _answer(self, request: Any) -> Any:
        rows = pb_utils.get_input_tensor_by_name(request, ROWS.name).shape()[0]
        call = Flattener(self._pipeline.classes)
        # The outputs are numbered after the inputs, none of which the result refers to.
        call.tensors += [torch.empty(0)] * len(self._guard.contract.tensor_names)
        result = self._pipeline.postprocess(
            self._guard.finish(call, receive_ports(self._middle.outputs, request.inputs()))
        )
        return respond(response_to_wire(result_arrays(result, self._interface.outputs), rows, self._interface))
