"""Says what a module's graphs are for: the calls of a glue, or the middle of an ensemble."""

import collections
from collections.abc import Mapping, Sequence

import torch

from ..errors import AttemptFailedError
from ..export.conditions import satisfies
from ..export.trace import Trace
from ..records.capture import CallGroup, RecordedCall, Recording
from ..records.survey import Survey
from ..runtime.graphs.guard import describe_condition
from .sizes import Family, conditions_with_gaps

_MAX_STEPS_PER_MODULE = 2


class Goal:
    """Graphs for a glue. PyTorch answers the calls that they leave."""

    most_graphs = 12
    cut_at: Mapping[str, torch.nn.Module] | None = None
    caller_sees_arguments = True
    is_optional = True
    """PyTorch may be chosen instead, for being faster."""
    calls_on_reserves = True
    is_ensemble = False

    def hop_seconds(self, pieces: int) -> float:
        """Estimates what a call loses on its way to other processes and back."""
        return 1e-3

    def check_recording(self, recording: Recording) -> None:
        """Raises `AttemptFailedError` if the goal is out of reach, as the other checks do."""

    def check_trace(
        self, trace: Trace, group: CallGroup, taken: Sequence[RecordedCall], moving: Sequence[Family]
    ) -> None:
        """Raises if a trace cannot serve this layout. `taken` are the calls that meet the trace's conditions."""

    def why_not_merged(self, calls: Sequence[RecordedCall]) -> str | None:
        return None


class EnsembleGoal(Goal):
    """One graph for all of `run`, cut into steps. An ensemble refuses whatever that graph leaves."""

    most_graphs = 1
    caller_sees_arguments = False
    calls_on_reserves = False
    is_ensemble = True

    def __init__(self, cut_at: Mapping[str, torch.nn.Module], survey: Survey, is_required: bool) -> None:
        self.cut_at = cut_at
        self.is_optional = not is_required
        self._model_has_limit = bool(survey.own_limits)

    def needs(self, must_answer: bool, is_beyond: bool) -> bool:
        """Tells whether a graph has to take a call.

        A user who asks for an ensemble accepts that it refuses sizes beyond the samples.
        """
        return must_answer or (is_beyond and self.is_optional)

    def hop_seconds(self, pieces: int) -> float:
        return (pieces + 1) * 4e-4

    def check_recording(self, recording: Recording) -> None:
        groups = [g for g in recording.groups if any(self.needs(c.must_answer, c.is_beyond) for c in g.calls)]
        if len(groups) > 1 or recording.skipped:
            raise AttemptFailedError(next(iter(recording.skipped), "its calls differ in structure, rank or flags"))

    def check_trace(
        self, trace: Trace, group: CallGroup, taken: Sequence[RecordedCall], moving: Sequence[Family]
    ) -> None:
        """Raises `AttemptFailedError` if the trace misses a call or a size that the ensemble has to take.

        Unless the user asked for an ensemble, it also raises if a module runs so often that its steps would hold too
        many copies of its weights.
        """
        missed = [call for call in group.calls if self.needs(call.must_answer, call.is_beyond) and call not in taken]
        relaxed = {
            condition: condition.relaxed([call.sizes for call in group.calls]) for condition in trace.conditions()
        }
        broken = [c for c, text in relaxed.items() if not all(satisfies(call.sizes, [text]) for call in missed)]
        if missed and not broken:
            raise AttemptFailedError("the code depends on the value of a number")
        broken = broken or [c for c, text in relaxed.items() if self._leaves_sizes_out(text, moving, taken[0])]
        if condition := max(broken, key=lambda condition: bool(condition.place), default=None):
            text = describe_condition(condition.text, group.tensor_names, group.number_names)
            place = f" ({condition.place})" if condition.place else ""
            raise AttemptFailedError(f"the code depends on sizes: {text}{place}")
        if self.is_optional:
            for path, count in collections.Counter(path for path, _ in trace.taps).items():
                if count > _MAX_STEPS_PER_MODULE:
                    raise AttemptFailedError(
                        f"{path or 'the model'} runs {count} times, and each step would hold its weights"
                    )

    def _leaves_sizes_out(self, condition: str, moving: Sequence[Family], base: RecordedCall) -> bool:
        if conditions_with_gaps([condition], moving, base.sizes):
            return True
        if self.is_optional:
            for family in moving:
                _, highest = family.reach(lambda sizes: satisfies(sizes, [condition]), base.sizes)
                if highest is not None and not (self._model_has_limit and highest == family.high):
                    return True
        return False

    def why_not_merged(self, calls: Sequence[RecordedCall]) -> str | None:
        is_other = any(call.shapes[0][:1] != (call.entry_rows,) for call in calls)
        return "its rows are not those of the request" if is_other else None
