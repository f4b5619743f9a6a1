"""Finds the few graphs that take a module's recorded calls between them."""

import collections
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence

from ..errors import AttemptFailedError
from ..export.conditions import Condition, satisfies, spell_axis
from ..export.flat_module import Variables
from ..export.trace import Trace
from ..records.capture import CallGroup, RecordedCall, Recording
from .context import TuningContext
from .exported_graph import ExportedGraph, open_contract, why_batches_are_limited
from .goals import Goal
from .holes import call_in_a_hole
from .later_steps import with_later_steps
from .made_up_batches import joined_calls
from .made_up_chunks import ChunkGroup, chunk_calls, find_prompt_graph
from .replay import Replayer
from .sizes import Family, conditions_with_gaps, equal_axes, families, varying_axes
from .tracing import Tracer

_MAX_FIXED_SIZES = 3
_MIN_JOINED_REQUESTS = 8


class _FixedSizeError(AttemptFailedError):
    """The trace holds for one size of an axis alone, as where Python loops over it."""


class NumbersAs(enum.Enum):
    """How the numbers that vary among the calls enter a trace, in the order that this is tried."""

    SIZES = enum.auto()
    """Whole numbers are like sizes, which the code may branch on. The others are tensors."""
    TENSORS = enum.auto()
    CONSTANT_INTEGERS = enum.auto()
    CONSTANTS = enum.auto()


def choose_variables(group: CallGroup, calls: Sequence[RecordedCall], numbers_as: NumbersAs) -> Variables:
    """Decides which axes and numbers a trace leaves open. Any other number gets its commonest value in `calls`."""
    seen, number_place = [call.sizes for call in group.calls], len(group.tensor_names)
    varying = varying_axes(seen)
    numbers = [index for place, index in varying if place == number_place]
    whole = {index for index in numbers if isinstance(calls[0].numbers[index], int)}
    inputs = {NumbersAs.CONSTANT_INTEGERS: set(numbers) - whole, NumbersAs.CONSTANTS: set()}.get(numbers_as, numbers)
    counts: collections.Counter[tuple[float | None, ...]] = collections.Counter()
    for call in calls:
        constants = tuple(None if index in inputs else number for index, number in enumerate(call.numbers))
        counts[constants] += (call.weight + 1) * call.must_answer
    # Code often has a path of its own for a size of 1, which then traces only if the size is a plain number.
    axes = [(n, axis) for n, axis in varying if n != number_place and (axis == 0 or _is_ever_more(calls, n, axis))]
    if numbers_as is NumbersAs.SIZES:
        axes += [(number_place, n) for n in sorted(whole) if all(call.numbers[n] >= 0 for call in group.calls)]
    return Variables(tuple(axes), equal_axes(axes, seen), counts.most_common(1)[0][0])


class GraphChooser:
    """Chooses a module's graphs: traces from a call that no graph takes yet, until none is left."""

    def __init__(
        self,
        recording: Recording,
        context: TuningContext,
        goal: Goal,
        replayer: Replayer,
        prove: Callable[[ExportedGraph], None],
    ) -> None:
        """Starts with no graphs. `prove` raises `AttemptFailedError` for a graph that is not to be kept."""
        self._recording = recording
        self._context = context
        self._goal = goal
        self._replayer = replayer
        self._prove = prove
        self._graphs: list[ExportedGraph] = []
        self._given_up: list[CallGroup] = []
        self.gaps: list[str] = list(recording.skipped)
        """Why some calls stay in PyTorch."""
        self._tracer = Tracer(recording, context, goal.cut_at)

    @property
    def has_a_trace(self) -> bool:
        return self._tracer.has_a_trace

    def choose(self) -> list[ExportedGraph]:
        """Exports the graphs that the module needs, those for the samples first."""
        groups = [with_later_steps(group, self._replayer, self._context.classes) for group in self._recording.groups]
        groups.sort(key=lambda group: -_weight(group.calls))
        total, lost = sum(_weight(group.calls) for group in groups), 0
        for group in groups:
            self._take_all(group, [call for call in group.calls if call.must_answer])
            lost += _weight(self._left(group))
            if lost * 2 > total:
                break
        if not self._graphs or lost * 2 > total:
            raise AttemptFailedError(self.gaps[-1] if self.gaps else "only probes beyond the samples call it")
        if self._goal.most_graphs > 1:
            for group in groups:
                self._take_other_sizes(group)
        if self._context.joins_calls and self._goal.most_graphs > 1:
            self._take_joined_calls()
        if self._context.is_served and self._goal.most_graphs > 1:
            self._take_chunks()
        return self._graphs

    def _left(self, group: CallGroup) -> list[RecordedCall]:
        taken = {call for graph in self._graphs for call in graph.calls}
        return [call for call in group.calls if call not in taken]

    def _take_other_sizes(self, group: CallGroup) -> None:
        """Exports graphs for the sizes beyond the samples, and between them."""
        lengths = [(place, axis) for place, axis in varying_axes([call.shapes for call in group.calls]) if axis]
        # A graph for a length of 1 alone would add a whole export to the build, and PyTorch is quick on so little.
        beyond = [c for c in self._left(group) if c.is_beyond and all(c.shapes[n][axis] > 1 for n, axis in lengths)]
        if not self._take_all(group, beyond):
            return
        while call := call_in_a_hole(group, [graph for graph in self._graphs if graph.group is group], self._replayer):
            if not self._take_all(group, [call]):
                return

    def _take_joined_calls(self) -> None:
        """Exports a graph for batches of a loop's calls. If that fails, the report says that they are not batched."""
        is_exported = any(call.weight > 1 for graph in self._graphs for call in graph.calls)
        count = max(_MIN_JOINED_REQUESTS, self._context.merged_rows)
        if is_exported and (group := joined_calls(self._recording, self._replayer, self._context.classes, count)):
            self._take_made_up(group)

    def _take_chunks(self) -> None:
        """Adds the graph for the later chunks of a long prompt. Without it, the report says that prompts run whole."""
        prompt = find_prompt_graph(self._graphs)
        if prompt and not prompt.why_not_cut and (group := chunk_calls(prompt, self._replayer, self._context.classes)):
            self._take_made_up(group)

    def _take_made_up(self, group: CallGroup) -> None:
        gaps = list(self.gaps)
        self._take_all(group, [call for call in group.calls if call.must_answer])
        self.gaps = gaps

    def _take_all(self, group: CallGroup, needed: list[RecordedCall]) -> bool:
        """Exports graphs until the needed calls are all taken. Returns whether that went without a failure."""
        ways, gaps_before = list(NumbersAs), len(self.gaps)
        while needed and group not in self._given_up:
            if len(self._graphs) == self._goal.most_graphs:
                self.gaps.append(f"it would need more than {self._goal.most_graphs} graphs, the most for one module")
                break
            if reason := self._context.why_not_exported(self._recording):
                self.gaps.append(reason)
                break
            variables = choose_variables(group, needed, ways[0])
            try:
                self._graphs.append(self._export(group, needed, variables))
            except AttemptFailedError as error:
                ways = [way for way in ways if choose_variables(group, needed, way) != variables]
                if ways and not isinstance(error, _FixedSizeError):
                    continue
                # Where only a made-up call failed, the other sizes are still worth their graphs.
                is_hopeless = isinstance(error, _FixedSizeError) or any(call.typical for call in needed)
                self.gaps.append(str(error) if is_hopeless else f"for {needed[0].origin}, {error}")
                self._given_up += [group] if is_hopeless else []
                break
            needed = [call for call in needed if call not in self._graphs[-1].calls]
        return len(self.gaps) == gaps_before and group not in self._given_up

    def _export(self, group: CallGroup, needed: Sequence[RecordedCall], variables: Variables) -> ExportedGraph:
        """Traces one of the `needed` calls, or reuses a kept trace, and returns the first graph that passes its proof.

        The graph also takes the group's other remaining calls that meet its conditions. Raises `AttemptFailedError` if
        none passes.
        """
        calls = _fitting(list(dict.fromkeys([*self._left(group), *needed])), variables)

        def preference(call: RecordedCall) -> tuple[object, ...]:
            """Ranks a call as the example for a trace.

            Sizes of 1, and sizes that are equal by chance, lead a trace to assume that they stay so.
            """
            sizes = [call.sizes[place][axis] for place, axis in variables.axes]
            return call not in needed, sizes.count(1), not call.typical, -len(set(sizes)), call.elements

        def check(trace: Trace, taken: Sequence[RecordedCall]) -> list[Family]:
            moving = families(variables.axes, [call.sizes for call in taken])
            self._goal.check_trace(trace, group, taken, moving)
            self._require_worthwhile(trace, group, taken, variables)
            return moving

        def check_before_writing(trace: Trace) -> None:
            for _, taken in itertools.islice(_choices(trace.conditions(), calls), 1):
                check(trace, taken)

        failure = AttemptFailedError("the trace does not take its own example")
        for written in self._tracer.ways(group, min(calls, key=preference), variables, check_before_writing):
            trace = written.trace
            for texts, taken in _choices(trace.conditions(), calls):
                gaps = conditions_with_gaps(texts, check(trace, taken), taken[0].sizes)
                contract = open_contract(trace, group, taken, variables, texts)
                reason = self._why_not_merged(trace, group, taken, gaps) or written.why_rows_mix
                graph = ExportedGraph(
                    written.sources,
                    contract,
                    group,
                    taken,
                    variables.axes,
                    reason,
                    trace.inspected_inputs,
                    trace.may_read_whole_length,
                )
                try:
                    self._prove(graph)
                except AttemptFailedError as error:
                    failure = error
                    continue
                if written.keep:
                    written.keep()
                return graph
        raise failure

    def _require_worthwhile(
        self, trace: Trace, group: CallGroup, taken: Sequence[RecordedCall], variables: Variables
    ) -> None:
        """Raises if a trace fixes so many sizes that a graph for each is not worth it.

        A graph for each size is worth it only for a few sizes, or where there are no parts to tune instead.
        """
        if any(axis or place == len(group.tensor_names) for place, axis in varying_axes([c.sizes for c in taken])):
            return  # A cache that is full stays the same size, while its position moves on.
        texts = {condition.text for condition in trace.conditions()}
        has_parts = any(True for _ in self._recording.module.children())
        for place, axis in (axis for axis in variables.axes if axis[0] < len(group.tensor_names)):
            size = taken[0].shapes[place][axis]
            is_one_of_many = len({call.shapes[place][axis] for call in group.calls}) > _MAX_FIXED_SIZES
            is_optional = has_parts or not any(call.must_answer for call in taken)
            if f"{spell_axis((place, axis))} == {size}" in texts and size > 1 and is_one_of_many and is_optional:
                raise _FixedSizeError(f"the code fixes the size of axis {axis} of {group.tensor_names[place]!r}")

    def _why_not_merged(
        self, trace: Trace, group: CallGroup, calls: Sequence[RecordedCall], gaps: Sequence[str]
    ) -> str | None:
        if isinstance(group, ChunkGroup):
            return "the chunks of a prompt run on their own"
        if trace.checks.fails_together:
            return "an index out of range in one request would fail the others"
        return why_batches_are_limited(gaps) or self._goal.why_not_merged(calls)


def _is_ever_more(calls: Sequence[RecordedCall], place: int, axis: int) -> bool:
    return any(call.shapes[place][axis] != 1 for call in calls)


def _fitting(calls: Sequence[RecordedCall], variables: Variables) -> list[RecordedCall]:
    """Returns the calls that have the sizes and numbers which a trace with these variables fixes."""
    fixed_at_1 = set(varying_axes([call.shapes for call in calls])) - set(variables.axes)
    return [
        call
        for call in calls
        if all(call.shapes[place][axis] == 1 for place, axis in fixed_at_1)
        and all(fixed in (None, number) for fixed, number in zip(variables.constants, call.numbers, strict=True))
    ]


def _weight(calls: Sequence[RecordedCall]) -> int:
    return sum(call.weight for call in calls if call.must_answer)


def _choices(
    conditions: Sequence[Condition], calls: Sequence[RecordedCall]
) -> Iterator[tuple[list[str], list[RecordedCall]]]:
    """Yields conditions and the calls that meet them: first with those about layout lifted, then as traced."""
    relaxed = [condition.relaxed([call.sizes for call in calls]) for condition in conditions]
    strict = [condition.text for condition in conditions]
    for texts in [relaxed] if relaxed == strict else [relaxed, strict]:
        if taken := [call for call in calls if satisfies(call.sizes, texts)]:
            yield texts, taken
