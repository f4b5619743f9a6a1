"""The first and last steps of an ensemble. Besides the user's functions, they hold the graphs to their contract."""

from collections.abc import Sequence
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from .calls import flatten_call
from .exchange import read_request, respond
from .gate import Gate, UnprovenError, input_name
from .leaves import result_arrays
from .pipeline import Pipeline
from .remote_graph import receive_ports, send_ports
from .specs import Serving
from .tree import Flattener
from .wire import request_from_wire, response_to_wire


class _Step:
    def __init__(self, pipeline: Pipeline, serving: Serving) -> None:
        assert serving.middle is not None
        self._pipeline = pipeline
        self._interface = serving.interface
        self._middle = serving.middle
        self._gate = Gate(serving.middle.contract)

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
    def _answer(self, request: Any) -> Any:
        pipeline = self._pipeline
        arrays = request_from_wire(read_request(request), self._interface)
        inputs = pipeline.preprocess(pipeline.arguments(arrays, self._interface))
        call = flatten_call(pipeline.run_binder.call(self._canonical, inputs), pipeline.classes)
        if call.signature != self._middle.contract.signature:
            raise UnprovenError(
                f"the inputs {call.parts.tensor_paths} are empty, or differ from the samples' in structure or dtype"
            )
        feed = self._gate.feed(call.parts)
        return pb_utils.InferenceResponse(send_ports(self._middle.inputs, feed, self._middle.max_batch_size > 0))

    def _canonical(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._pipeline.run_binder.canonical(args, kwargs)


class Postprocess(_Step):
    def _answer(self, request: Any) -> Any:
        contract = self._middle.contract
        tensors = receive_ports(self._middle.outputs, request.inputs())
        rows = len(next(iter(tensors.values())))
        # A result may hold some of the inputs as they are; those come straight from the first step.
        call = Flattener(self._pipeline.classes)
        for name, ranges in zip(contract.tensor_names, contract.ranges, strict=True):
            echoed = tensors.pop(input_name(name), None)
            call.tensors.append(torch.empty(0) if echoed is None else echoed if ranges else echoed.reshape(()))
        result = self._pipeline.postprocess(self._gate.finish(call, tensors))
        return respond(response_to_wire(result_arrays(result, self._interface.outputs), rows, self._interface))
