"""Finds the steps that may be merged, by making merged calls under the watch that the server keeps too."""

import contextlib
import dataclasses
import dis
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from ...checks.comparison import Compare
from ...errors import is_our_fault, summarize
from ...records.capture import UserModel
from ...records.stored_calls import EntryCall
from ...runtime.graphs.module_state import names_in
from ...runtime.pipeline import Pipeline
from ...runtime.specs import Interface, MergePlan, Reads, Step
from ...runtime.values.merging import answer_alone
from ...runtime.worker.merged_steps import MergedSteps, NotMergeableError
from ...runtime.worker.row_watch import Rows, RowWatch
from ...runtime.worker.users_code import is_users, place_of, users_frame
from .row_templates import library_given_the_templates

# With these, code can name a value and put it into its result, and do nothing else with it.
_PASSING_ON = ("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_TUPLE", "NOP")


def plan_merging(
    model: UserModel, interface: Interface, groups: Sequence[Sequence[EntryCall]], compare: Compare
) -> MergePlan:
    """Raises `NotMergeableError` if `run` itself has to run for each request."""
    pipeline, plan = model.pipeline, MergePlan()
    while True:
        rehearsal = _Rehearsal(pipeline, replace(interface, merge_plan=plan))
        try:
            _rehearse(rehearsal, groups, compare)
        except NotMergeableError as error:
            # `run` may only have seen the padding that a merged `preprocess` added.
            step = Step.PREPROCESS if error.step == Step.RUN else error.step
            if step is None or step in plan.alone or step not in pipeline.steps:
                raise
            plan = MergePlan({**plan.alone, step: str(error)}, reads=_reads_of(model))
        else:
            return replace(
                plan, handovers=tuple(sorted(rehearsal.handovers)), templates=tuple(sorted(rehearsal.templates))
            )


def _rehearse(rehearsal: MergedSteps, groups: Sequence[Sequence[EntryCall]], compare: Compare) -> None:
    failures = []
    for group in groups:
        answers = answer_alone([call.request for call in group], rehearsal.answer)
        if isinstance(answers, NotMergeableError) or (isinstance(answers, Exception) and is_our_fault(answers)):
            raise answers
        if isinstance(answers, Exception):
            failures.append(answers)  # The server then answers each request alone.
            continue
        for call, answer in zip(group, answers, strict=True):
            if problem := compare(call.answer, answer).problem:
                raise NotMergeableError(f"a row's answer changes with the rows beside it ({problem})")
    if failures and len(failures) == len(groups):
        raise NotMergeableError(f"a merged call fails ({summarize(failures[0])})")


class _Rehearsal(MergedSteps):
    """Learns the places where the code hands rows to a library, instead of being held to them."""

    def __init__(self, pipeline: Pipeline, interface: Interface) -> None:
        super().__init__(pipeline, interface)
        self.handovers: set[str] = set()
        self.templates: set[str] = set()

    def _new_watch(self, rows: int, pads: bool) -> RowWatch:
        return _ReturnWatch(rows, pads)

    def _require_known_handovers(self, step: Step, watch: RowWatch) -> None:
        assert isinstance(watch, _ReturnWatch)
        self.handovers |= watch.handovers
        self.templates |= watch.templates
        if not watch.returns_rows or step == Step.POSTPROCESS:
            return
        if step == Step.PREPROCESS:
            raise NotMergeableError(f"preprocess() gives run() rows as Python values ({watch.returns_rows})", step)
        if Step.POSTPROCESS in self._pipeline.steps and Step.POSTPROCESS not in self._plan.alone:
            raise NotMergeableError(
                f"run() gives postprocess() rows as Python values ({watch.returns_rows})", Step.POSTPROCESS
            )


class _ReturnWatch(RowWatch):
    """Also sees what a library gives back after it read rows. Anything but tensors must go straight into the result."""

    def __init__(self, rows: int, pads: bool) -> None:
        super().__init__(rows, pads)
        self.returns_rows: str | None = None
        self.templates: set[str] = set()
        self._awaited: dict[CodeType, tuple[FrameType, str]] = {}
        self._callers: set[FrameType] = set()
        self._profiler = sys.getprofile()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with super().watching():
                yield
        finally:
            sys.setprofile(self._profiler)

    def fills_templates(self, frame: FrameType) -> bool:
        if (library := library_given_the_templates(frame)) is None:
            return False
        self._awaited[library] = frame, place_of(frame)
        sys.setprofile(self._on_event)
        return True

    def on_handover(self, caller: FrameType | None) -> None:
        super().on_handover(caller)
        if caller is None:  # The step is a library's own function.
            self.returns_rows = self.returns_rows or "from a library"
        else:
            self._callers.add(caller)
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        caller = frame.f_back
        if event == "call" and frame.f_code in self._awaited and self._awaited[frame.f_code][0] is caller:
            self.templates.add(self._awaited.pop(frame.f_code)[1])
            self.on_handover(caller)
        is_called_back = event == "call" and self._callers and is_users(frame.f_code.co_filename)
        if is_called_back and any(map(_is_text, frame.f_locals.values())):
            self.seen = self.seen or f"is handed rows by a library ({place_of(frame)})"
        if event != "return" or not self._callers.intersection((caller, frame)):
            return
        if caller in self._callers and not _holds_only_tensors(value):
            assert caller is not None
            self.returns_rows = place_of(caller)
            if not all(map(_only_passes_on, _users_frames(caller))):
                self.seen = self.seen or f"works on rows that a library gave back ({place_of(caller)})"
        self._callers -= {caller, frame}
        if not self._callers and not self._awaited:
            sys.setprofile(self._profiler)


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes) or (type(value) in (list, tuple) and any(map(_is_text, value)))


def _users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame := users_frame(frame):
        yield frame
        frame = frame.f_back


def _only_passes_on(frame: FrameType) -> bool:
    rest = (step.opname for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return next(name for name in rest if name not in _PASSING_ON) == "RETURN_VALUE"


def _holds_only_tensors(value: Any, is_nested: bool = False) -> bool:
    """An unknown object beside tensors, such as a cache, counts as more of them."""
    if value is None or isinstance(value, torch.Tensor | Rows):
        return True
    if isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value):
        members = value if isinstance(value, Mapping | list | tuple) else vars(value)
        items = members.values() if isinstance(members, Mapping) else members
        holds_a_tensor = any(isinstance(item, torch.Tensor) for item in items)
        return all(_holds_only_tensors(item, holds_a_tensor) for item in items)
    return is_nested and not isinstance(value, str | bytes | int | float | set | np.ndarray | np.generic)


def _reads_of(model: UserModel) -> Reads:
    """Every name in the user's files, as a branch that no sample takes may be the one that keeps a value."""
    functions = [getattr(step, "function", step) for step in model.pipeline.steps.values()]
    spaces = [*model.namespaces.values(), *(f.__globals__ for f in functions if inspect.isfunction(f))]
    codes = [f.__code__ for f in functions if inspect.isfunction(f)]
    for file in {space["__file__"] for space in spaces if is_users(space.get("__file__") or torch.__file__)}:
        codes.append(compile("".join(linecache.getlines(file)), file, "exec"))
    names = {"function", *(name for code in codes for name in names_in(code))}
    return Reads(tuple(sorted(names)), tuple(sorted({space["__name__"] for space in spaces})))
