"""Tunes modules from the top down, and steps back from a choice that is wrong end to end.

The command and the Python API both drive this. They differ only in their `Subject`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..backends.precisions import FULL_PRECISION, roughness
from ..errors import require_sound_storage
from ..records.capture import Recording
from ..records.inspection import display_path
from ..records.options import PYTORCH, TuneOptions
from ..records.tolerance import Tolerance
from ..records.tuning import Attempt, Status, TunedModule
from ..runtime.graphs.lent_weights import lending
from ..runtime.state.frozen import CHANGED_STATE
from .context import TuningContext
from .goals import Goal
from .module_tuner import ModuleResult, ModuleTuner
from .reserves import try_reserves
from .whole_answers import Problem, Subject, WholeAnswers

_MAX_SUSPECTS = 8


def _gap_note(path: str, reason: str) -> str:
    return f"Some calls of {display_path(path)} stay in PyTorch: {reason}."


class ModuleSearch:
    """Chooses a candidate for each module, and holds those that are still in the running in case it is wrong."""

    def __init__(self, subject: Subject, options: TuneOptions, own_precisions: Sequence[str], goal: Goal) -> None:
        self._subject = subject
        self._options = options
        self._own_precisions = own_precisions
        self._goal = goal
        self._tried: dict[str, tuple[Recording, TuningContext]] = {}
        self._ranked: dict[str, list[TunedModule]] = {}
        self._attempts: dict[tuple[str, str], Attempt] = {}
        self._notes: dict[str, list[str]] = {}
        self._traced_in_vain: list[str] = []
        self._stopped: str | None = None
        self._whole = WholeAnswers(subject, options, own_precisions, self._tried)
        self.left_in_pytorch: dict[str, str] = {}

    def run(self, starts: Sequence[tuple[Recording, TuningContext]]) -> None:
        while starts:
            failed = [(recording, context) for recording, context in starts if not self._tune(recording, context)]
            starts = self._parts_of(failed)
            while not starts and (dropped := self._step_back_until_right()):
                starts = self._parts_of([self._tried[path] for path in dropped])
        if self._goal.calls_on_reserves and self._call_on_reserves():
            self._step_back_until_right()

    @property
    def chosen(self) -> list[TunedModule]:
        return [replace(ranked[0], within_samples=()) for ranked in self._ranked.values()]

    @property
    def tolerance(self) -> Tolerance:
        return self._whole.tolerance(self.chosen)

    @property
    def is_gated(self) -> bool:
        return self._whole.is_gated(self.chosen)

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        chosen = {(tuned.path, tuned.candidate) for tuned in self.chosen}
        return tuple(
            replace(attempt, status=Status.CHOSEN, reason="") if key in chosen else attempt
            for key, attempt in self._attempts.items()
        )

    @property
    def notes(self) -> list[str]:
        """The notes for the report: where the search stopped, calls left in PyTorch, and precisions not used."""
        notes = [self._stopped] if self._stopped else []
        if self.tolerance.min_equal_share is not None:
            notes.append(
                "In 16 bits, a near tie can give another token than PyTorch's. Every step's logits and cache were "
                f"within the tolerance, and {self._whole.equal_share:.0%} of the answers were the same to the end."
            )
        for tuned in self.chosen:
            name = display_path(tuned.path)
            notes += self._notes[tuned.path]
            notes += [_gap_note(tuned.path, CHANGED_STATE)] if tuned.path in self._whole.changed_state else []
            notes += [f"In {name}, {note}." for graph in tuned.graphs for note in graph.notes]
            for precision in sorted(set(self._options.precisions) - {tuned.precision, FULL_PRECISION}):
                own = [a for a in self._attempts.values() if a.module == tuned.path]
                lost = [a for a in own if precision in a.candidate and not a.candidate.startswith(PYTORCH)]
                if tuned.precision in self._own_precisions:
                    why = "; ".join(f"{a.candidate}: {a.reason}" for a in lost) or "only fp32 weights are converted"
                    notes.append(f"{name} stays in {tuned.precision}, not {precision} ({why}).")
        return list(dict.fromkeys(notes))

    def tried(self, path: str) -> tuple[Recording, TuningContext]:
        return self._tried[path]

    def _tune(self, recording: Recording, context: TuningContext) -> bool:
        """Tunes one module. Returns False if its children should be tried instead.

        Where the whole is not worth a graph, its parts are worth one even less.
        """
        path = recording.path
        self._tried[path] = (recording, context)
        with lending(recording.module):
            result = ModuleTuner(recording, context, self._goal, self._whole.try_out).tune()
        for reason in (*(attempt.reason for attempt in result.attempts), *result.gaps):
            require_sound_storage(reason)
        self._attempts |= {(path, attempt.candidate): attempt for attempt in result.attempts}
        if result.reason:
            self.left_in_pytorch[path] = result.reason
            self._traced_in_vain += [path] if result.has_a_trace and not result.lost_race else []
        else:
            self._take(path, result)
        return not result.reason or result.lost_race

    def _take(self, path: str, result: ModuleResult) -> None:
        self._ranked[path] = list(result.ranked)
        self._notes[path] = [_gap_note(path, gap) for gap in result.gaps]

    def _call_on_reserves(self) -> bool:
        """Tries the reserve backends on the modules that no other took, from the top down.

        Returns whether any was taken.
        """
        count = len(self._ranked)
        for path in self._traced_in_vain:
            recording, context = self._tried[path]
            if not context.target.reserves or any(self._is_within(path, tuned) for tuned in self._ranked):
                continue
            has_tuned_parts = any(self._is_within(tuned, path) for tuned in self._ranked)
            with lending(recording.module):
                result = try_reserves(recording, context, self._goal, has_tuned_parts)
            self._attempts |= {(path, attempt.candidate): attempt for attempt in result.attempts}
            if result.ranked:
                self._take(path, result)
                self.left_in_pytorch = {
                    other: reason for other, reason in self.left_in_pytorch.items() if not self._is_within(other, path)
                }
        return len(self._ranked) > count

    def _is_within(self, inner: str, outer: str) -> bool:
        return self._tried[inner][0].module in self._tried[outer][0].module.modules()

    def _parts_of(self, failed: Sequence[tuple[Recording, TuningContext]]) -> list[tuple[Recording, TuningContext]]:
        parts = []
        for context in {id(context): context for _, context in failed}.values():
            if context.why_time_is_up:
                self._stopped = f"Not all modules were tried: {context.why_time_is_up}."
                continue
            recordings = self._subject.parts_of([recording for recording, own in failed if own is context], context)
            parts += [(recording, context) for recording in recordings if recording.path not in self._tried]
        return parts

    def _step_back_until_right(self) -> list[str]:
        """Returns the modules that went back to PyTorch."""
        dropped = []
        while self._ranked and (problem := self._first_problem(self._ranked)):
            if problem.is_beyond and self._hold_to_samples(problem):
                continue
            path = self._culprit() if problem.module is None else problem.module
            key, reason = (path, self._ranked[path].pop(0).candidate), f"end to end, {problem.text}"
            self._attempts[key] = replace(self._attempts[key], status=Status.FAILED, reason=reason)
            if not self._ranked[path]:
                del self._ranked[path]
                self.left_in_pytorch[path] = reason
                dropped.append(path)
        return dropped

    def _hold_to_samples(self, problem: Problem) -> bool:
        """Narrows the graphs to the samples' sizes. Returns whether any took more than those."""
        wide = [path for path, ranked in self._ranked.items() if ranked[0].within_samples]
        for path in wide:
            best = self._ranked[path][0]
            self._ranked[path][0] = replace(best, graphs=best.within_samples, within_samples=())
            self._notes[path].append(f"{display_path(path)} is held to the samples' sizes, as {problem.text}.")
        return bool(wide)

    def _culprit(self) -> str:
        """Returns the least accurate module, preferring one whose next candidate, or PyTorch, cures the whole."""

        def is_cure(path: str) -> bool:
            return not self._first_problem(self._ranked | {path: self._ranked[path][1:]})

        by_roughness = sorted(self.chosen, key=lambda t: (roughness(t.precision), t.largest_error), reverse=True)
        suspects = [tuned.path for tuned in by_roughness]
        return next(filter(is_cure, suspects[:_MAX_SUSPECTS] if len(suspects) > 1 else ()), suspects[0])

    def _first_problem(self, ranked: Mapping[str, Sequence[TunedModule]]) -> Problem | None:
        chosen = [candidates[0] for candidates in ranked.values() if candidates]
        return self._whole.first_problem(chosen)
