"""Finds the few graphs that take a module's recorded calls between them."""

import collections
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..errors import AttemptFailedError
from ..export.conditions import dynamic_axes, narrow, satisfies, size_ranges
from ..export.flat_module import Constants
from ..export.onnx_adoption import adopt_file
from ..export.onnx_export import export_trace
from ..export.trace import Trace, trace_module
from ..records.capture import CallGroup, RecordedCall, Recording
from ..records.releases import Release
from ..runtime.dispatch.guard import describe_condition
from ..runtime.onnx_module import OnnxModule
from ..runtime.specs import Contract
from ..runtime.values.class_names import ClassTable
from .proof import Export, call_size

MOST_GRAPHS = 6
_MOST_FIXED_SIZES = 3
_MOST_STEPS_PER_MODULE = 2


@dataclass(frozen=True)
class WholeRun:
    """The module is all of `run`, and has to become one graph, cut into the steps of an ensemble."""

    cut_at: Mapping[str, torch.nn.Module]
    is_required: bool


class GraphChooser:
    def __init__(
        self,
        recording: Recording,
        classes: ClassTable,
        release: Release,
        scratch: Path,
        prove: Callable[[Export], None],
        whole_run: WholeRun | None,
    ) -> None:
        self._recording = recording
        self._classes = classes
        self._release = release
        self._scratch = scratch
        self._prove = prove
        self._whole_run = whole_run
        self.exports: list[Export] = []
        self.gaps: list[str] = list(recording.skipped)
        """Why some calls stay in PyTorch."""

    def find(self) -> None:
        groups = [group for group in self._recording.groups if any(call.must_answer for call in group.calls)]
        if self._whole_run and (len(groups) > 1 or self.gaps):
            raise AttemptFailedError(next(iter(self.gaps), "its calls differ in structure, rank or flags"))
        total = sum(_weight(group.calls) for group in groups)
        lost = 0
        for group in sorted(groups, key=lambda group: -_weight(group.calls)):
            lost += _weight(self._cover_group(group))
            if lost * 2 > total:
                break
        if not self.exports or lost * 2 > total or (self._whole_run and self.gaps):
            raise AttemptFailedError(self.gaps[-1] if self.gaps else "only probes beyond the samples call it")

    def _cover_group(self, group: CallGroup) -> list[RecordedCall]:
        """Returns the calls that no graph takes."""
        left = list(group.calls)
        # A number that the code branches on cannot be an input; a whole number is the likelier to be one.
        input_types = [(int, float), (float,), ()]
        while any(call.must_answer for call in left):
            if len(self.exports) == MOST_GRAPHS:
                self.gaps.append(f"it would need more than {MOST_GRAPHS} graphs, the most for one module")
                break
            constants = _constants(left, input_types[0])
            try:
                export = self._export(group, left, constants)
            except AttemptFailedError as error:
                while input_types and _constants(left, input_types[0]) == constants:
                    del input_types[0]
                if input_types and not self._whole_run:
                    continue
                self.gaps.append(str(error))
                break
            self.exports.append(export)
            left = [call for call in left if call not in export.calls]
        return left

    def _export(self, group: CallGroup, left: Sequence[RecordedCall], constants: Constants) -> Export:
        calls = [
            call for call in left if all(c is None or c == n for c, n in zip(constants, call.numbers, strict=True))
        ]
        dynamic = dynamic_axes([call.shapes for call in calls])

        def preference(call: RecordedCall) -> tuple[object, ...]:
            sizes = [call.shapes[tensor][axis] for tensor, axis in dynamic]
            return not call.must_answer, sizes.count(1), -len(set(sizes)), call_size(call)

        example = min(calls, key=preference)
        module, path = self._recording.module, self._recording.path
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        if isinstance(module, OnnxModule):
            trace, pieces = adopt_file(module, path, group, example, self._classes, self._release, folder)
        else:
            cut_at = self._whole_run.cut_at if self._whole_run else None
            trace = trace_module(module, group, example, dynamic, constants, self._classes, cut_at)
            for texts, taken in itertools.islice(_choices(trace, calls), 1):  # Before the slow part.
                self._require_worthwhile(trace, group, left, taken, narrow(texts, [call.shapes for call in taken])[1])
            pieces = export_trace(trace, module, path, folder)
            trace = replace(trace, conditions=tuple(trace.read_conditions()))
        failure = AttemptFailedError("the trace does not take its own example")
        for texts, taken in _choices(trace, calls):
            conditions, gaps = narrow(texts, [call.shapes for call in taken])
            self._require_worthwhile(trace, group, left, taken, gaps)
            export = Export(
                pieces,
                _contract(trace, group, taken, constants, conditions),
                group,
                taken,
                self._why_not_merged(trace, taken, gaps),
            )
            try:
                self._prove(export)
            except AttemptFailedError as error:
                failure = error
            else:
                return export
        raise failure

    def _require_worthwhile(
        self,
        trace: Trace,
        group: CallGroup,
        left: Sequence[RecordedCall],
        taken: Sequence[RecordedCall],
        gaps: Sequence[str],
    ) -> None:
        missed = [call for call in left if call.must_answer and call not in taken]
        if self._whole_run and (missed or gaps):
            broken = [
                c
                for c in trace.conditions
                if c.relaxed in gaps or not all(satisfies(m.shapes, [c.relaxed]) for m in missed)
            ]
            condition = max(broken or trace.conditions, key=lambda condition: bool(condition.place), default=None)
            if condition is None:
                raise AttemptFailedError("the code depends on the value of a number")
            place = f" ({condition.place})" if condition.place else ""
            raise AttemptFailedError(
                f"the code depends on sizes: {describe_condition(condition.text, group.tensor_names)}{place}"
            )
        if self._whole_run and not self._whole_run.is_required:
            for path, count in collections.Counter(path for path, _ in trace.taps).items():
                if count > _MOST_STEPS_PER_MODULE:
                    raise AttemptFailedError(
                        f"{path or 'the model'} runs {count} times, and each step would hold its weights"
                    )
        ranges = size_ranges([call.shapes for call in taken])
        has_parts = any(True for _ in self._recording.module.children())
        for tensor, axis in (
            dynamic_axes([call.shapes for call in left]) if has_parts and len(taken) * 2 < len(left) else ()
        ):
            low, high = ranges[tensor][axis]
            is_fixed = any(c.text == f"shape[{tensor}][{axis}] == {low}" for c in trace.conditions)
            if is_fixed and low == high and len({call.shapes[tensor][axis] for call in left}) > _MOST_FIXED_SIZES:
                raise AttemptFailedError(f"the code fixes the size of axis {axis} of {group.tensor_names[tensor]!r}")

    def _why_not_merged(self, trace: Trace, calls: Sequence[RecordedCall], gaps: Sequence[str]) -> str | None:
        if trace.fails_together:
            return "an index out of range in one request would fail the others"
        if any("][0]" in gap for gap in gaps):
            return "it does not take every batch size"
        if self._whole_run and any(call.shapes[0][:1] != (call.entry_rows,) for call in calls):
            return "its rows are not those of the request"
        return None


def _weight(calls: Sequence[RecordedCall]) -> int:
    return sum(call.weight for call in calls if call.must_answer)


def _constants(calls: Sequence[RecordedCall], input_types: tuple[type, ...]) -> Constants:
    """None for each number that varies and may be an input; for the others, their commonest values."""
    varies = [len(set(values)) > 1 for values in zip(*(call.numbers for call in calls), strict=True)]
    counts: collections.Counter[Constants] = collections.Counter()
    for call in calls:
        key = tuple(None if v and isinstance(n, input_types) else n for n, v in zip(call.numbers, varies, strict=True))
        counts[key] += (call.weight + 1) * call.must_answer
    return counts.most_common(1)[0][0]


def _choices(trace: Trace, calls: Sequence[RecordedCall]) -> Iterator[tuple[list[str], list[RecordedCall]]]:
    """The conditions and the calls that meet them: first with sizes of 1 let in, then as the trace has them."""
    relaxed = [call for call in calls if satisfies(call.shapes, [c.relaxed for c in trace.conditions])]
    lifted = [c for c in trace.conditions if not all(satisfies(call.shapes, [c.text]) for call in relaxed)]
    if relaxed:
        yield [c.relaxed if c in lifted else c.text for c in trace.conditions], relaxed
    strict = [c.text for c in trace.conditions]
    if lifted and (taken := [call for call in calls if satisfies(call.shapes, strict)]):
        yield strict, taken


def _contract(
    trace: Trace, group: CallGroup, calls: Sequence[RecordedCall], constants: Constants, conditions: tuple[str, ...]
) -> Contract:
    return Contract(
        signature=group.signature,
        tensor_names=group.tensor_names,
        number_names=group.number_names,
        ranges=size_ranges([call.shapes for call in calls]),
        conditions=conditions,
        constants=constants,
        number_ranges=tuple(
            (min(values), max(values)) for values in zip(*(call.numbers for call in calls), strict=True)
        ),
        index_limits=trace.index_limits,
        index_sources=trace.index_sources,
        may_be_infinite=(),
        outcome=trace.outcome,
    )
