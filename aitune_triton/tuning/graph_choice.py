"""Finds the few graphs that take a module's recorded calls between them."""

import collections
import enum
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..backends.base import SourceFormat
from ..errors import AttemptFailedError
from ..export.conditions import Condition, satisfies, spell_axis
from ..export.flat_module import Variables
from ..export.formats import WRITERS
from ..export.onnx_adoption import adopt_file
from ..export.sources import Source
from ..export.trace import Trace, trace_module
from ..records.capture import CallGroup, RecordedCall, Recording
from ..runtime.onnx_module import OnnxModule
from .context import TuningContext
from .exported_graph import ExportedGraph, open_contract
from .goals import Goal
from .holes import call_in_a_hole
from .replay import Replayer
from .sizes import Family, conditions_with_gaps, equal_axes, families, varying_axes

_MOST_FIXED_SIZES = 3
Sources = dict[SourceFormat, Source | AttemptFailedError]


class NumbersAs(enum.Enum):
    """How the numbers that vary among the calls enter a trace, in the order that this is tried."""

    SIZES = enum.auto()
    """Whole numbers are like sizes, which the code may branch on. The others are tensors."""
    TENSORS = enum.auto()
    CONSTANT_INTEGERS = enum.auto()
    CONSTANTS = enum.auto()


def choose_variables(group: CallGroup, calls: Sequence[RecordedCall], numbers_as: NumbersAs) -> Variables:
    """A number that is not an input gets its commonest value among `calls`."""
    seen, number_place = [call.sizes for call in group.calls], len(group.tensor_names)
    varying = varying_axes(seen)
    numbers = [index for place, index in varying if place == number_place]
    whole = {index for index in numbers if isinstance(calls[0].numbers[index], int)}
    inputs = {NumbersAs.CONSTANT_INTEGERS: set(numbers) - whole, NumbersAs.CONSTANTS: set()}.get(numbers_as, numbers)
    counts: collections.Counter[tuple[float | None, ...]] = collections.Counter()
    for call in calls:
        constants = tuple(None if index in inputs else number for index, number in enumerate(call.numbers))
        counts[constants] += (call.weight + 1) * call.must_answer
    axes = [axis for axis in varying if axis[0] != number_place]
    if numbers_as is NumbersAs.SIZES:
        axes += [(number_place, n) for n in sorted(whole) if all(call.numbers[n] >= 0 for call in group.calls)]
    return Variables(tuple(axes), equal_axes(axes, seen), counts.most_common(1)[0][0])


class GraphChooser:
    """Traces from a call that no graph takes yet, until none is left."""

    def __init__(
        self,
        recording: Recording,
        context: TuningContext,
        goal: Goal,
        replayer: Replayer,
        prove: Callable[[ExportedGraph], None],
    ) -> None:
        self._recording = recording
        self._context = context
        self._goal = goal
        self._replayer = replayer
        self._prove = prove
        self._graphs: list[ExportedGraph] = []
        self.gaps: list[str] = list(recording.skipped)
        """Why some calls stay in PyTorch."""

    def choose(self) -> list[ExportedGraph]:
        """Those that the samples need come first."""
        self._goal.check_recording(self._recording)
        groups = sorted(self._recording.groups, key=lambda group: -_weight(group.calls))
        total, lost, unfinished = sum(_weight(group.calls) for group in groups), 0, []
        for group in groups:
            gaps_before = len(self.gaps)
            lost += _weight(self._take_all(group, self._left(group), lambda call: call.must_answer))
            if lost * 2 > total:
                break
            unfinished += [group] if len(self.gaps) == gaps_before else []
        if not self._graphs or lost * 2 > total:
            raise AttemptFailedError(self.gaps[-1] if self.gaps else "only probes beyond the samples call it")
        for group in unfinished if self._goal.most_graphs > 1 else ():
            self._take_other_sizes(group)
        return self._graphs

    def _left(self, group: CallGroup) -> list[RecordedCall]:
        taken = {call for graph in self._graphs for call in graph.calls}
        return [call for call in group.calls if call not in taken]

    def _take_other_sizes(self, group: CallGroup) -> None:
        """Beyond the samples, and between them."""
        if any(call.is_wanted for call in self._take_all(group, self._left(group), lambda call: call.is_wanted)):
            return
        while call := call_in_a_hole(group, [graph for graph in self._graphs if graph.group is group], self._replayer):
            if self._take_all(group, [call], lambda _: True):
                return

    def _take_all(
        self, group: CallGroup, left: list[RecordedCall], is_needed: Callable[[RecordedCall], bool]
    ) -> list[RecordedCall]:
        """Returns the calls that no graph takes."""
        ways = list(NumbersAs)
        while needed := list(filter(is_needed, left)):
            if len(self._graphs) == self._goal.most_graphs:
                self.gaps.append(f"it would need more than {self._goal.most_graphs} graphs, the most for one module")
                break
            variables = choose_variables(group, needed, ways[0])
            try:
                graph = self._export(group, left, needed, variables)
            except AttemptFailedError as error:
                ways = list(itertools.dropwhile(lambda way: choose_variables(group, needed, way) == variables, ways))  # noqa: B023
                if ways:
                    continue
                self.gaps.append(str(error))
                break
            self._graphs.append(graph)
            left = [call for call in left if call not in graph.calls]
        return left

    def _export(
        self, group: CallGroup, left: Sequence[RecordedCall], needed: Sequence[RecordedCall], variables: Variables
    ) -> ExportedGraph:
        calls = [
            call for call in left if all(c in (None, n) for c, n in zip(variables.constants, call.numbers, strict=True))
        ]

        def preference(call: RecordedCall) -> tuple[object, ...]:
            """Sizes of 1, and sizes that are equal by chance, lead a trace to assume that they stay so."""
            sizes = [call.sizes[place][axis] for place, axis in variables.axes]
            return call not in needed, sizes.count(1), -len(set(sizes)), call.elements

        def check(trace: Trace, taken: Sequence[RecordedCall]) -> list[Family]:
            moving = families(variables.axes, [call.sizes for call in taken])
            self._goal.check_trace(trace, group, taken, moving)
            self._require_worthwhile(trace, group, left, taken, variables)
            return moving

        example = min(calls, key=preference)
        module, classes = self._recording.module, self._context.classes
        folder = Path(tempfile.mkdtemp(dir=self._context.scratch))
        if isinstance(module, OnnxModule):
            release = self._context.target.release
            trace, source = adopt_file(module, self._recording.path, group, example, classes, release, folder)
            sources: Sources = {SourceFormat.ONNX: source}
        else:
            trace = trace_module(module, group, example, variables, classes, self._goal.cut_at)
            for _, taken in itertools.islice(_choices(trace.conditions(), calls), 1):  # Before the slow part.
                check(trace, taken)
            sources = self._write(trace, folder)
        failure = AttemptFailedError("the trace does not take its own example")
        for texts, taken in _choices(trace.conditions(), calls):
            gaps = conditions_with_gaps(texts, check(trace, taken), taken[0].sizes)
            contract = open_contract(trace, group, taken, variables, texts)
            graph = ExportedGraph(
                sources, contract, group, taken, variables.axes, self._why_not_merged(trace, taken, gaps)
            )
            try:
                self._prove(graph)
            except AttemptFailedError as error:
                failure = error
            else:
                return graph
        raise failure

    def _write(self, trace: Trace, folder: Path) -> Sources:
        wanted = {backend.source for backend in self._context.target.backends}
        sources: Sources = {}
        for source_format, write in WRITERS.items():
            if source_format in wanted:
                (own_folder := folder / source_format.name).mkdir()
                try:
                    sources[source_format] = write(trace, self._recording.module, self._recording.path, own_folder)
                except AttemptFailedError as error:
                    sources[source_format] = error
        failures = [source for source in sources.values() if isinstance(source, AttemptFailedError)]
        if len(failures) == len(sources):
            raise failures[-1]
        return sources

    def _require_worthwhile(
        self,
        trace: Trace,
        group: CallGroup,
        left: Sequence[RecordedCall],
        taken: Sequence[RecordedCall],
        variables: Variables,
    ) -> None:
        """A graph for each size is worth it only for a few sizes that the samples have."""
        texts = {condition.text for condition in trace.conditions()}
        has_parts = any(True for _ in self._recording.module.children())
        for place, axis in (axis for axis in variables.axes if axis[0] < len(group.tensor_names)):
            size = taken[0].shapes[place][axis]
            if size > 1 and f"{spell_axis((place, axis))} == {size}" in texts:
                others = {call.shapes[place][axis] for call in left if call.must_answer}
                is_one_of_many = has_parts and len(others) > _MOST_FIXED_SIZES and len(taken) * 2 < len(left)
                if is_one_of_many or not any(call.must_answer for call in taken):
                    raise AttemptFailedError(f"the code fixes the size of axis {axis} of {group.tensor_names[place]!r}")

    def _why_not_merged(self, trace: Trace, calls: Sequence[RecordedCall], gaps: Sequence[str]) -> str | None:
        if trace.checks.fails_together:
            return "an index out of range in one request would fail the others"
        if any("][0]" in gap for gap in gaps):
            return "it does not take every batch size"
        return self._goal.why_not_merged(calls)


def _weight(calls: Sequence[RecordedCall]) -> int:
    return sum(call.weight for call in calls if call.must_answer)


def _choices(
    conditions: Sequence[Condition], calls: Sequence[RecordedCall]
) -> Iterator[tuple[list[str], list[RecordedCall]]]:
    """The conditions and the calls that meet them: first with sizes of 1 let in, then as the trace has them."""
    relaxed = [call for call in calls if satisfies(call.sizes, [c.relaxed for c in conditions])]
    lifted = [c for c in conditions if not all(satisfies(call.sizes, [c.text]) for call in relaxed)]
    if relaxed:
        yield [c.relaxed if c in lifted else c.text for c in conditions], relaxed
    strict = [c.text for c in conditions]
    if lifted and (taken := [call for call in calls if satisfies(call.sizes, strict)]):
        yield strict, taken
