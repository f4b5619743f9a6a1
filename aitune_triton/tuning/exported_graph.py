"""A trace that was written out, with its contract and the recorded calls that it takes."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..backends.base import SourceFormat
from ..errors import AttemptFailedError
from ..export.conditions import Axis, Condition, spell_axis
from ..export.flat_module import Variables
from ..export.sources import Source
from ..export.trace import Trace
from ..records.capture import CallGroup, RecordedCall
from ..runtime.graphs.guard import Guard, describe_condition, input_name
from ..runtime.specs import UNBOUNDED, Contract
from .sizes import conditions_with_gaps, families, size_ranges

_MAX_CONDITIONS_SHOWN = 2
_LONG = 1024


@dataclass(frozen=True, eq=False)
class ExportedGraph:
    """An exported trace with its contract and its calls, which each candidate is compiled from and proven on."""

    sources: Mapping[SourceFormat, Source | AttemptFailedError]
    contract: Contract
    group: CallGroup
    calls: Sequence[RecordedCall]
    axes: Sequence[Axis]
    """The sizes and whole numbers that the trace left open."""
    why_not_merged: str | None
    inspected_inputs: frozenset[str] = frozenset()
    """The inputs of whole numbers that the code compares or counts."""
    may_read_whole_length: bool = True
    """Whether, by its trace, the values at a position may depend on how many positions there are."""

    @property
    def is_usual(self) -> bool:
        """Whether requests like the samples reach this graph."""
        return any(call.must_answer for call in self.calls)

    @property
    def may_be_long(self) -> bool:
        """Tells whether it takes large sizes along another axis than that of the rows."""
        moving = families([axis for axis in self.axes if axis[1]], [call.sizes for call in self.calls])
        limits = [family.reach(Guard(self.contract).takes, self.calls[0].sizes)[1] for family in moving]
        return any(limit is None or limit > _LONG for limit in limits)

    def closed_around(self, calls: Sequence[RecordedCall]) -> "ExportedGraph":
        """Returns the same graph, held to the sizes of these calls."""
        *ranges, number_ranges = size_ranges([call.sizes for call in calls])
        contract = replace(self.contract, ranges=tuple(ranges), number_ranges=number_ranges, proven=tuple(ranges))
        return replace(self, contract=contract, calls=calls)

    def assuming(self, conditions: Sequence[str]) -> "ExportedGraph":
        """Returns the same graph under further conditions, which name its inputs as a compiler does."""
        if not conditions:
            return self
        for place, name in enumerate(self.contract.tensor_names):
            conditions = [text.replace(f"shape[{input_name(name)!r}]", f"shape[{place}]") for text in conditions]
        seen = [call.sizes for call in self.calls]
        conditions = [Condition(text, about_layout="==" not in text).relaxed(seen) for text in conditions]
        moving = families(self.axes, seen)
        reason = self.why_not_merged or why_batches_are_limited(
            conditions_with_gaps(conditions, moving, self.calls[0].sizes)
        )
        contract = replace(self.contract, conditions=(*self.contract.conditions, *conditions))
        return replace(self, contract=contract, why_not_merged=reason)

    def describe_sizes(self) -> str:
        contract, base, parts = self.contract, self.calls[0].sizes, []
        moving = families(self.axes, [call.sizes for call in self.calls])
        for family in moving:
            lowest, highest = family.reach(Guard(contract).takes, base)
            span = f"from {lowest} up" if highest is None else f"{lowest} to {highest}"
            proof = "" if highest == family.high else f" (proven to {family.high})"
            parts.append(f"{self._name(spell_axis(family.leader))} {lowest if lowest == highest else span}{proof}")
        gaps = conditions_with_gaps(contract.conditions, moving, base)
        parts += [f"where {self._name(gap)}" for gap in gaps[:_MAX_CONDITIONS_SHOWN]]
        return ", ".join(parts) or "only the sizes of the samples"

    def _name(self, text: str) -> str:
        return describe_condition(text, self.group.tensor_names, self.group.number_names)


def why_batches_are_limited(gaps: Sequence[str]) -> str | None:
    return "it does not take every batch size" if any("][0]" in gap for gap in gaps) else None


def open_contract(
    trace: Trace, group: CallGroup, calls: Sequence[RecordedCall], variables: Variables, conditions: Sequence[str]
) -> Contract:
    """Returns a contract for every size that the trace allows, but for those that `dynamic_shapes` rules out."""
    *proven, seen_numbers = size_ranges([call.sizes for call in calls])
    ranges = [list(axes) for axes in proven]
    for place, axis in (axis for axis in variables.axes if axis[0] < len(ranges)):
        ranges[place][axis] = (1, UNBOUNDED)
    for bound in group.bounds:
        if ((place := group.tensor_names.index(bound.input)), bound.axis) in variables.axes:
            ranges[place][bound.axis] = (bound.low, bound.high)

    def number_range(index: int) -> tuple[float, float]:
        if (len(ranges), index) in variables.axes:
            return 0, UNBOUNDED
        # A whole number that was traced as a tensor may be a size or an index, with limits that the trace hides.
        is_free = variables.constants[index] is None and isinstance(seen_numbers[index][0], float)
        return (-sys.float_info.max, sys.float_info.max) if is_free else seen_numbers[index]

    return Contract(
        signature=group.signature,
        tensor_names=group.tensor_names,
        number_names=group.number_names,
        ranges=tuple(map(tuple, ranges)),
        conditions=tuple(dict.fromkeys(conditions)),
        constants=variables.constants,
        number_ranges=tuple(map(number_range, range(len(seen_numbers)))),
        index_limits=trace.index_limits,
        may_be_infinite=(),
        outcome=trace.outcome,
        value_checks=tuple(trace.checks.messages),
        proven=tuple(proven),
        reads=trace.reads,
    )
