"""Answers several requests, or one large one, with merged calls of the steps in which Python cannot see rows."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..graphs.module_state import ReadState
from ..pipeline import Pipeline
from ..specs import Interface, Kind, Node, Step
from ..values.class_names import ClassTable
from ..values.leaves import LIST_KINDS, UnsupportedValueError, join, kind_of, result_arrays, split
from ..values.merging import equal_groups, in_pieces, merge, split_rows
from ..values.wire import Arrays, count_rows
from .loop_exits import LoopExits
from .row_watch import Rows, RowWatch

_FORM = ""
"""The name under which a value's structure travels with its leaves. No leaf has it."""


class NotMergeableError(Exception):
    """These requests have to be answered alone. `step` is the one at fault, if any."""

    def __init__(self, reason: str, step: Step | None = None) -> None:
        super().__init__(reason)
        self.step = step


@dataclass(frozen=True)
class _Form:
    """How to put a value together from its leaves."""

    structure: Node
    kinds: tuple[tuple[str, Kind | None], ...]


def _as_arrays(value: Any, rows: int, classes: ClassTable, step: Step, is_result: bool) -> Arrays:
    """Each leaf as something that the merger can join and cut; a value of the whole request has rank 0."""
    try:
        structure, leaves = split(value, "", classes, is_result)
    except UnsupportedValueError as error:
        raise NotMergeableError(f"a value between the steps cannot be cut into rows: {error}", step) from None
    kinds = {name: kind_of(leaf, is_result) for name, leaf in leaves.items()}
    arrays = {_FORM: _boxed(_Form(structure, tuple(kinds.items())))}
    for name, leaf in leaves.items():
        if isinstance(leaf, list):
            arrays[name] = np.fromiter(leaf, object, len(leaf))
        else:
            arrays[name] = leaf if isinstance(leaf, torch.Tensor | np.ndarray) else _boxed(leaf)
        if arrays[name].shape[:1] != (rows,) and (arrays[name].ndim or is_result):
            raise NotMergeableError(f"{name!r}, between the steps, does not have one row for each row", step)
    return arrays


def _boxed(value: Any) -> Any:
    box = np.empty((), object)
    box[()] = value
    return box


def _as_value(arrays: Arrays, form: _Form, classes: ClassTable, as_list: Callable[[Any], list[Any]]) -> Any:
    leaves: dict[str, Any] = {}
    for name, kind in form.kinds:
        array = arrays[name]
        if kind in LIST_KINDS:
            leaves[name] = as_list(array)
        else:
            leaves[name] = array.item() if array.dtype == object else array
    return join(form.structure, leaves, classes)


def _with_watched_rows(value: Any, step: Step) -> Any:
    """For the arguments of a first step, as the wire gives them."""
    if type(value) is list and kind_of(value, is_result=True) in LIST_KINDS:
        return Rows(value)
    if type(value) in (list, tuple):
        return type(value)(_with_watched_rows(item, step) for item in value)
    if type(value) is dict:
        return {key: _with_watched_rows(item, step) for key, item in value.items()}
    leaves = split(value, "value", ClassTable())[1].values()
    if not all(isinstance(leaf, torch.Tensor | str | bytes | int | float) for leaf in leaves):
        raise NotMergeableError(f"{step}() is given rows in a form that plain Python reads freely", step)
    return value


class MergedSteps:
    """Follows the interface's plan, and raises `NotMergeableError` rather than depart from it."""

    def __init__(self, pipeline: Pipeline, interface: Interface) -> None:
        self._pipeline = pipeline
        self._interface = interface
        self._plan = interface.merge_plan
        self._state: ReadState | None = None

    def answer(self, requests: Sequence[Arrays]) -> list[Arrays]:
        """The requests agree in all but their rows."""
        if self._plan.alone and (self._state is None or self._state.has_moved()):
            self._state = self._read_state()
        with torch.no_grad():
            if Step.PREPROCESS not in self._plan.alone:
                return self._answer_group(requests, self._from_request)
            prepared = [self._prepare(request) for request in requests]
            answers: dict[int, Arrays] = {}
            for group in equal_groups(prepared):
                answered = self._answer_group([prepared[index] for index in group], self._from_prepared)
                answers.update(zip(group, answered, strict=True))
            return [answers[index] for index in range(len(requests))]

    def _prepare(self, request: Arrays) -> Arrays:
        pipeline = self._pipeline
        inputs = pipeline.preprocess(pipeline.arguments(request, self._interface))
        self._require_same_state()
        return _as_arrays(dict(inputs), count_rows(request), pipeline.classes, Step.RUN, is_result=False)

    def _answer_group(self, group: Sequence[Arrays], start: Callable[[Arrays], tuple[Any, bool]]) -> list[Arrays]:
        forms: set[_Form] = set()
        merged = in_pieces(functools.partial(self._merged, start, forms), merge(group), self._interface.max_batch_size)
        parts = split_rows(merged, [count_rows(member) for member in group])
        if Step.POSTPROCESS not in self._plan.alone:
            return parts
        if len(forms) > 1:
            raise NotMergeableError("the pieces' results differ in structure")
        return [self._finish(part, *forms) for part in parts]

    def _merged(self, start: Callable[[Arrays], tuple[Any, bool]], forms: set[_Form], piece: Arrays) -> Arrays:
        pipeline, rows = self._pipeline, count_rows(piece)
        inputs, pads = start(piece)
        unproven = self._interface.unproven_exits
        exits = LoopExits(rows)
        with exits if unproven else contextlib.nullcontext():
            result = self._call(Step.RUN, inputs, rows, pads)
        if exits.split.intersection(unproven):
            raise NotMergeableError("some rows ended before others")
        self._require_same_state()
        if Step.POSTPROCESS not in self._plan.alone:
            return result_arrays(self._call(Step.POSTPROCESS, result, rows, pads), self._interface.outputs)
        arrays = _as_arrays(result, rows, pipeline.classes, Step.RUN, is_result=True)
        forms.add(arrays.pop(_FORM).item())
        return arrays

    def _from_request(self, piece: Arrays) -> tuple[Any, bool]:
        first = Step.PREPROCESS if Step.PREPROCESS in self._pipeline.steps else Step.RUN
        arguments = _with_watched_rows(self._pipeline.arguments(piece, self._interface), first)
        pads = any(field.kind in LIST_KINDS for field in self._interface.inputs)
        return self._call(Step.PREPROCESS, arguments, count_rows(piece), pads), pads

    def _from_prepared(self, piece: Arrays) -> tuple[Any, bool]:
        form: _Form = piece[_FORM].item()
        if any(kind == Kind.ARRAY and piece[name].ndim for name, kind in form.kinds):
            raise NotMergeableError("run() is given NumPy arrays, which plain Python reads freely", Step.RUN)
        pads = any(kind in LIST_KINDS for _, kind in form.kinds)
        return _as_value(piece, form, self._pipeline.classes, Rows), pads

    def _finish(self, part: Arrays, form: _Form) -> Arrays:
        result = self._pipeline.postprocess(_as_value(part, form, self._pipeline.classes, list))
        self._require_same_state()
        return result_arrays(result, self._interface.outputs)

    def _call(self, step: Step, value: Any, rows: int, pads: bool) -> Any:
        if step != Step.RUN and step not in self._pipeline.steps:
            return value
        watch = self._new_watch(rows, pads)
        with watch.watching():
            result = getattr(self._pipeline, step)(value)
        if watch.seen:
            raise NotMergeableError(f"{step}() {watch.seen}", step)
        self._require_known_handovers(step, watch)
        return result

    def _new_watch(self, rows: int, pads: bool) -> RowWatch:
        return RowWatch(rows, pads, self._plan.templates)

    def _require_known_handovers(self, step: Step, watch: RowWatch) -> None:
        if new := watch.handovers.difference(self._plan.handovers):
            raise NotMergeableError(f"{step}() hands rows to a library where no sample did ({min(new)})", step)

    def _read_state(self) -> ReadState:
        holder, reads = torch.nn.Module(), self._plan.reads
        vars(holder)["steps"] = (self._pipeline.model, *self._pipeline.steps.values())
        return ReadState(holder, ("steps", *reads.names), reads.homes)

    def _require_same_state(self) -> None:
        """Steps of different requests take turns, so one must leave nothing behind for the next."""
        if self._state is not None and self._state.has_moved():
            raise NotMergeableError("a step keeps a value on the model or in a global, where another request sees it")
