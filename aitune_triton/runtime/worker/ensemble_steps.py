"""The first and last steps of an ensemble. Besides the user's functions, they hold the graphs to their contract."""

import copy
import functools
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..graphs.guard import Guard, Tensors, UnprovenError, chain
from ..graphs.run_step import WHOLE_RUN, RunStep
from ..pipeline import Pipeline
from ..specs import ANSWERED, ROWS, Serving
from ..state.frozen import CHANGED_STATE, FrozenState
from ..values.calls import FlatCall, flatten_call
from ..values.leaves import result_arrays
from ..values.merging import in_pieces
from ..values.messages import Request
from ..values.tree import Flattener
from ..values.wire import Arrays, count_rows, request_from_wire, response_to_wire
from .relay_link import RelayLink
from .remote_graph import receive_ports, remote_graph, send_ports
from .seeds import seed_of
from .tally import Metric
from .turns import Turns


class _Step:
    """Answers each request on its own."""

    def __init__(self, pipeline: Pipeline, serving: Serving) -> None:
        assert serving.middle is not None
        self._pipeline = pipeline
        self._interface = serving.interface
        (self._middle,) = serving.middle.steps
        self._guard = Guard(serving.middle.contract)

    def read(self, request: Request) -> Request:
        return request

    def choose(self, requests: Sequence[Request]) -> list[int]:
        return [0]

    def answer(self, requests: Sequence[Request]) -> list[Arrays]:
        (request,) = requests
        self._pipeline.seed(seed_of(request.parameters))
        with torch.no_grad():
            return [self._answer(request.arrays)]

    def _answer(self, arrays: Arrays) -> Arrays:
        raise NotImplementedError


class Preprocess(_Step):
    """Turns a request into the inputs of the first graph."""

    def __init__(self, pipeline: Pipeline, serving: Serving, link: RelayLink, turns: Turns) -> None:
        super().__init__(pipeline, serving)
        self._state = FrozenState(RunStep(pipeline), self._guard.contract.reads)
        self._graphs = functools.partial(turns.call, chain([remote_graph(g, link) for g in serving.middle_steps]))
        self._tally = link.tally

    def read(self, request: Request) -> Request:
        return replace(request, arrays=request_from_wire(request.arrays, self._interface, request.parameters))

    def _answer(self, arrays: Arrays) -> Arrays:
        call, rows = self._call_of_run(arrays), count_rows(arrays)
        try:
            if 0 < self._middle.max_batch_size < rows:
                return self._answer_in_pieces(call, rows)
            return self._pass_on(self._guard.feed(call.parts), rows, np.zeros((rows, 1), np.uint8))
        except UnprovenError as error:
            if call.parts.tensor_paths == list(arrays):
                raise
            raise UnprovenError(f"input {_listed(arrays)} is past a limit: after preprocess(), {error}") from None

    def _call_of_run(self, arrays: Arrays) -> FlatCall:
        pipeline = self._pipeline
        inputs = pipeline.preprocess(pipeline.arguments(arrays, self._interface))
        call = flatten_call(pipeline.run_binder.call(self._canonical, inputs), pipeline.classes)
        if call.signature != self._guard.contract.signature:
            raise UnprovenError(
                f"input {_listed(arrays)} leads to tensors that are empty, or unlike the samples' in structure or dtype"
            )
        if self._state.has_changed():
            raise UnprovenError(f"{CHANGED_STATE}; build with --layout glue")
        return call

    def _answer_in_pieces(self, call: FlatCall, rows: int) -> Arrays:
        """Answers a request of more rows than the graphs take.

        An ensemble has no loop. So this step calls the graphs, and their outputs go past them beside one row.
        """
        feeds: list[Tensors] = []

        def run(tensors: Any) -> Any:
            piece = copy.copy(call.parts)
            piece.tensors = list(tensors.values())
            feeds[:] = [self._guard.feed(piece)]
            made = self._graphs(feeds[0])
            return {port.name: made[port.name] for port in self._middle.outputs}

        tensors: Any = dict(zip(call.parts.tensor_paths, call.parts.tensors, strict=True))
        torch.save((rows, in_pieces(run, tensors, self._middle.max_batch_size)), saved := io.BytesIO())
        one_row = {name: tensor[:1] for name, tensor in feeds[0].items()}
        return self._pass_on(one_row, 1, np.frombuffer(saved.getbuffer(), np.uint8)[None])

    def _pass_on(self, feed: Tensors, rows: int, answered: Any) -> Arrays:
        self._tally.add(Metric.MODULE_CALLS, module=WHOLE_RUN, route="graph")
        feed = feed | {ROWS.name: torch.zeros(rows, dtype=torch.uint8)}
        ports = (*self._middle.inputs, ROWS)
        return send_ports(ports, feed, self._middle.max_batch_size > 0) | {ANSWERED.name: answered}

    def _canonical(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._pipeline.run_binder.canonical(args, kwargs)


class Postprocess(_Step):
    """Turns the outputs of the last graph into the response."""

    def _answer(self, given: Arrays) -> Arrays:
        answered = given[ANSWERED.name]
        if answered.shape[1] > 1:
            rows, outputs = torch.load(io.BytesIO(answered.tobytes()), weights_only=True)
        else:
            rows, outputs = len(given[ROWS.name]), receive_ports(self._middle.outputs, given)
        call = Flattener(self._pipeline.classes)
        # The outputs are numbered after the inputs, none of which the result refers to.
        call.tensors += [torch.empty(0)] * len(self._guard.contract.tensor_names)
        try:
            result = self._guard.finish(call, outputs)
        except UnprovenError as error:
            names = _listed([field.name for field in self._interface.inputs])
            raise UnprovenError(f"input {names} is past a limit: {error}") from None
        arrays = result_arrays(self._pipeline.postprocess(result), self._interface.outputs)
        return response_to_wire(arrays, rows, self._interface)


def _listed(names: Any) -> str:
    return " or ".join(map(repr, names))
