"""Runs requests in PyTorch, and learns from their results what the entry's outputs are."""

import contextlib
import hashlib
import logging
import pickle
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...backends.precisions import tolerance_for
from ...checks.comparison import Difference, compare, json_keys
from ...errors import BadInputError, UserCodeError, user_code
from ...records.stored_calls import SEED, EntryCall
from ...runtime.pipeline import Pipeline, is_stream
from ...runtime.specs import Field, Interface, Kind, Node
from ...runtime.values.dtypes import own_precision
from ...runtime.values.leaves import UnsupportedValueError, split
from ...runtime.values.refusal import RefusedError
from ...runtime.values.streams import joined, responses_in
from ...runtime.values.wire import Arrays, check_bounds
from ..loading.samples import describe_leaf, widen
from .probes import Probe

logger = logging.getLogger(__name__)

_ENDED = object()
_Response = tuple[Arrays, list[Field], Node]
"""A response's arrays, their fields, and its structure."""


class Answerer:
    """Answers requests to an interface of which only the inputs are known yet."""

    def __init__(self, pipeline: Pipeline, interface: Interface) -> None:
        self.interface = interface
        self.outputs: dict[str, Field] = {}
        self.results: dict[Node, None] = {}
        self.streams: bool | None = None
        self.notes: list[str] = []
        self._pipeline = pipeline
        self._tolerance = tolerance_for(own_precision(found.module) for found in pipeline.modules.values())
        self._json_names: set[str] = set()

    def answer(self, request: Arrays, seed: int = SEED) -> Arrays:
        return self._as_one_answer([arrays for arrays, _, _ in self._run(request, seed, "on a sample", lambda: None)])

    def answer_if_taken(self, request: Arrays) -> Arrays | None:
        try:
            return self.answer(request)
        except UserCodeError:
            return None

    def compare(self, expected: Arrays, actual: Arrays) -> Difference:
        return compare(expected, actual, self._tolerance, json_keys(expected, self._json_names, self._has_parts))

    def collect(self, probes: Iterable[Probe], after_step: Callable[[], None] = lambda: None) -> tuple[EntryCall, ...]:
        """Returns the distinct probes that the model answers, each with its answer. They decide the outputs."""
        calls: dict[bytes, EntryCall] = {}
        for probe in probes:
            if (key := _digest_of(probe.request)) not in calls and (
                answer := self._answer_probe(probe, after_step)
            ) is not None:
                flags = probe.must_answer, probe.typical, probe.is_beyond
                calls[key] = EntryCall(probe.request, answer, probe.origin, *flags)
        return tuple(replace(call, answer=self._conform(call.answer)) for call in calls.values())

    @property
    def _has_parts(self) -> bool:
        return bool(self.streams) or self.interface.has_sequences

    def _as_one_answer(self, responses: list[Arrays]) -> Arrays:
        return joined(filter(None, responses)) if self._has_parts else responses[0]

    def _answer_probe(self, probe: Probe, after_step: Callable[[], None]) -> Arrays | None:
        """Runs a probe in PyTorch, widens the known outputs to fit its result, and returns the answer.

        Returns None if the probe is refused, fails, or gives a result that does not fit. Raises instead if a `must_run`
        probe fails, or if the result of a `must_answer` probe does not fit.
        """
        try:
            for call in responses_in(probe.request, self.interface.has_sequences):
                check_bounds({name: array.shape for name, array in call.items()}, self.interface.bounds)
            responses = self._run(probe.request, SEED, f"on {probe.origin}", after_step)
            outputs = dict(self.outputs)
            for field in (field for _, fields, _ in responses for field in fields):
                outputs[field.name] = widen(outputs.get(field.name, field), field)
        except UnsupportedValueError as error:
            if probe.must_answer:
                raise BadInputError(f"The result for {probe.origin} does not fit the others: {error}.") from None
            return None
        except (BadInputError, RefusedError) as error:
            if probe.must_run and isinstance(error, BadInputError):
                raise
            cause = error.__cause__ if isinstance(error, UserCodeError) else error
            logger.debug("PyTorch does not answer %s: %r", probe.origin, cause)
            if probe.typical and isinstance(error, BadInputError):
                self.notes.append(f"PyTorch itself fails on {probe.origin}, so the server will too: {cause!r}.")
            return None
        self.outputs = outputs
        self.results |= dict.fromkeys(structure for _, _, structure in responses)
        return self._as_one_answer([arrays for arrays, _, _ in responses])

    def _run(self, request: Arrays, seed: int, where: str, after_step: Callable[[], None]) -> list[_Response]:
        responses: list[_Response] = []
        calls = self._pipeline.calls_of(request, self.interface, seed)
        while True:
            with user_code("in start_sequence()") if self.interface.has_sequences else contextlib.nullcontext():
                arguments = next(calls, None)
            if arguments is None:
                break
            responses += self._run_call(arguments, where, after_step)
        if not (self.streams or any(arrays for arrays, _, _ in responses)):
            raise BadInputError("The model returned nothing. Return at least one tensor, number or text.")
        self._json_names.update(f.name for _, fields, _ in responses for f in fields if f.kind == Kind.JSON_ROWS)
        return responses

    def _run_call(self, value: Any, where: str, after_step: Callable[[], None]) -> list[_Response]:
        pipeline, responses = self._pipeline, []
        with torch.no_grad():
            for step in (pipeline.preprocess, pipeline.run):
                with user_code(where):
                    value = step(value)
                after_step()
            self._require_one_manner(is_stream(value))
            with contextlib.closing(pipeline.results(value)) as results:
                while True:
                    with user_code(where):
                        if (result := next(results, _ENDED)) is _ENDED:
                            break
                        response = pipeline.postprocess(result)
                    responses.append(self._describe(response))
            after_step()
        return responses

    def _require_one_manner(self, streams: bool) -> None:
        if streams and self.interface.has_sequences:
            raise BadInputError("run() cannot yield in a model with start_sequence. Return one result for each call.")
        if self.streams not in (None, streams):
            raise BadInputError("run() yields for some calls and returns for others. Make it yield for all, or none.")
        self.streams = streams

    def _describe(self, response: Any) -> _Response:
        try:
            structure, leaves = split(response, "", self._pipeline.classes, is_result=True)
            described = [describe_leaf(name, leaf, is_result=True) for name, leaf in leaves.items()]
        except UnsupportedValueError as error:
            raise BadInputError(f"The result cannot be sent by Triton: {error}. Convert it in postprocess().") from None
        return {field.name: array for array, field in described}, [field for _, field in described], structure

    def _conform(self, answer: Arrays) -> Arrays:
        """Gives an output that is a float in some calls that type in all. A whole number may stand in this one."""
        floats = {name for name, f in self.outputs.items() if f.kind == Kind.NUMBER and f.dtype == "float64"}
        responses = [
            {name: array.astype(np.float64) if name in floats else array for name, array in response.items()}
            for response in responses_in(answer, self._has_parts)
        ]
        return self._as_one_answer(responses)


def _digest_of(request: Arrays) -> bytes:
    parts = [(name, a.shape, a.tolist() if a.dtype == object else a.tobytes()) for name, a in request.items()]
    return hashlib.sha256(pickle.dumps(parts)).digest()
