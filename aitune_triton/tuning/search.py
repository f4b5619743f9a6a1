"""Tunes modules from the top down, and steps back from a choice that is wrong end to end.

The command and the Python API both drive this. They differ only in their `Subject`.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ..backends.precisions import FULL_PRECISION, roughness, tolerance_for
from ..errors import AttemptFailedError, require_sound_storage
from ..host.machine import release_memory
from ..records.accuracy import Accuracy
from ..records.capture import Recording
from ..records.inspection import display_path
from ..records.options import PYTORCH, TuneOptions
from ..records.tolerance import Tolerance
from ..records.tuning import Attempt, Status, TunedModule
from ..runtime.dispatch.index_guard import guarding_probes
from ..runtime.dispatch.module_state import CHANGED_STATE
from ..runtime.dispatch.proxy import Proxy
from ..runtime.dispatch.stand_in import installed
from ..runtime.values.dtypes import own_precision
from .context import TuningContext
from .goals import Goal
from .module_tuner import ModuleResult, ModuleTuner, Verdict
from .replay import open_routes
from .reserves import try_reserves

logger = logging.getLogger(__name__)

_MOST_SUSPECTS = 8


@dataclass(frozen=True)
class Problem:
    """A whole answer that is not PyTorch's."""

    text: str
    is_beyond: bool = False
    """Only a request larger or smaller than the samples has it."""


class Subject(Protocol):
    """The model as a whole."""

    @property
    def own_score(self) -> float | None:
        """PyTorch's, by the user's gate. None without one."""

    def accuracy(self) -> Accuracy | None:
        """With the graphs in place. None without a gate."""

    def parts_of(self, recordings: Sequence[Recording], context: TuningContext) -> list[Recording]:
        """The modules to try in place of these."""

    def first_problem(self, tolerance: Tolerance | None, take_fallbacks: Callable[[], list[str]]) -> Problem | None:
        """Runs it with the graphs in place. `take_fallbacks` says why calls ran in PyTorch since it was last asked."""


def _gap_note(path: str, reason: str) -> str:
    return f"Some calls of {display_path(path)} stay in PyTorch: {reason}."


class ModuleSearch:
    """Holds, for each module, the candidates that are still in the running."""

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
        self._verdicts: dict[tuple[tuple[str, str], ...], Verdict] = {}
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
        return self._tolerance(self.chosen)

    @property
    def is_gated(self) -> bool:
        return self._is_gated(self.chosen)

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        chosen = {(tuned.path, tuned.candidate) for tuned in self.chosen}
        return tuple(
            replace(attempt, status=Status.CHOSEN, reason="") if key in chosen else attempt
            for key, attempt in self._attempts.items()
        )

    @property
    def notes(self) -> list[str]:
        notes = []
        for tuned in self.chosen:
            name = display_path(tuned.path)
            notes += self._notes[tuned.path]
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
        """Whether that settles it. Where the whole is not worth a graph, its parts are worth one even less."""
        path = recording.path
        self._tried[path] = (recording, context)
        result = ModuleTuner(recording, context, self._goal, self._try_out).tune()
        for reason in (*(attempt.reason for attempt in result.attempts), *result.gaps):
            require_sound_storage(reason)
        self._attempts |= {(path, attempt.candidate): attempt for attempt in result.attempts}
        if result.reason:
            self.left_in_pytorch[path] = result.reason
            self._traced_in_vain += [path] if result.has_a_trace and not result.lost_race else []
        else:
            self._take(path, result)
        return not result.reason or result.lost_race

    def _try_out(self, tuned: TunedModule) -> Verdict:
        """Whole answers, with only this module tuned. Sizes beyond the samples are left to the last check."""
        if not self._loses_precision([tuned]):
            return Verdict(score=self._subject.own_score)
        problem = self._first_wrong_answer([tuned])
        verdict = self._verdict([tuned])
        return replace(verdict, problem=problem.text) if problem and not problem.is_beyond else verdict

    def _take(self, path: str, result: ModuleResult) -> None:
        self._ranked[path] = list(result.ranked)
        self._notes[path] = [_gap_note(path, gap) for gap in result.gaps]

    def _call_on_reserves(self) -> bool:
        """On the modules that no other backend took, from the top down. Whether any was taken."""
        count = len(self._ranked)
        for path in self._traced_in_vain:
            recording, context = self._tried[path]
            tuned = {other: self._tried[other][0].module for other in self._ranked}
            if not context.target.reserves or any(recording.module in module.modules() for module in tuned.values()):
                continue
            result = try_reserves(recording, context, self._goal, list(tuned.values()))
            self._attempts |= {(path, attempt.candidate): attempt for attempt in result.attempts}
            if result.ranked:
                self._take(path, result)
                inner = [
                    other
                    for other in self.left_in_pytorch
                    if self._tried[other][0].module in recording.module.modules()
                ]
                self.left_in_pytorch = {p: why for p, why in self.left_in_pytorch.items() if p not in inner}
        return len(self._ranked) > count

    def _parts_of(self, failed: Sequence[tuple[Recording, TuningContext]]) -> list[tuple[Recording, TuningContext]]:
        parts = []
        for context in {id(context): context for _, context in failed}.values():
            recordings = self._subject.parts_of([recording for recording, own in failed if own is context], context)
            parts += [(recording, context) for recording in recordings if recording.path not in self._tried]
        return parts

    def _step_back_until_right(self) -> list[str]:
        """Returns the modules that went back to PyTorch."""
        dropped = []
        while self._ranked and (problem := self._first_problem(self._ranked)):
            if problem.is_beyond and self._hold_to_samples(problem):
                continue
            path = self._culprit()
            key, reason = (path, self._ranked[path].pop(0).candidate), f"end to end, {problem.text}"
            self._attempts[key] = replace(self._attempts[key], status=Status.FAILED, reason=reason)
            if not self._ranked[path]:
                del self._ranked[path]
                self.left_in_pytorch[path] = reason
                dropped.append(path)
        return dropped

    def _hold_to_samples(self, problem: Problem) -> bool:
        """Whether any graph took more than that."""
        wide = [path for path, ranked in self._ranked.items() if ranked[0].within_samples]
        for path in wide:
            best = self._ranked[path][0]
            self._ranked[path][0] = replace(best, graphs=best.within_samples, within_samples=())
            self._notes[path].append(f"{display_path(path)} is held to the samples' sizes, as {problem.text}.")
        return bool(wide)

    def _culprit(self) -> str:
        """The roughest module whose next candidate, or PyTorch, cures the whole; else the roughest."""

        def is_cure(path: str) -> bool:
            return not self._first_problem(self._ranked | {path: self._ranked[path][1:]})

        by_roughness = sorted(self.chosen, key=lambda t: (roughness(t.precision), t.largest_error), reverse=True)
        suspects = [tuned.path for tuned in by_roughness]
        return next(filter(is_cure, suspects[:_MOST_SUSPECTS] if len(suspects) > 1 else ()), suspects[0])

    def _first_problem(self, ranked: Mapping[str, Sequence[TunedModule]]) -> Problem | None:
        chosen = [candidates[0] for candidates in ranked.values() if candidates]
        if problem := self._first_wrong_answer(chosen):
            return problem
        return Problem(text) if (text := self._verdict(chosen).problem) else None

    def _first_wrong_answer(self, chosen: Sequence[TunedModule]) -> Problem | None:
        logger.info("Checking whole answers")
        with self._in_graphs(chosen) as take_fallbacks:
            tolerance = None if self._is_gated(chosen) else self._tolerance(chosen)
            return self._subject.first_problem(tolerance, take_fallbacks)

    def _verdict(self, chosen: Sequence[TunedModule]) -> Verdict:
        """That of the user's gate."""
        if self._subject.own_score is None or not self._loses_precision(chosen):
            return Verdict()
        if (key := tuple((tuned.path, tuned.candidate) for tuned in chosen)) not in self._verdicts:
            logger.info("Measuring the accuracy")
            try:
                with self._in_graphs(chosen):
                    accuracy = self._subject.accuracy()
            except AttemptFailedError as error:
                return Verdict(str(error))
            assert accuracy is not None
            self._verdicts[key] = Verdict(None if accuracy.passed else accuracy.describe(), accuracy.score)
        return self._verdicts[key]

    def _loses_precision(self, chosen: Sequence[TunedModule]) -> bool:
        return any(tuned.precision != own_precision(self._tried[tuned.path][0].module) for tuned in chosen)

    def _is_gated(self, chosen: Sequence[TunedModule]) -> bool:
        has_no_tolerance = self._options.rtol is None and self._options.atol is None
        return self._subject.own_score is not None and has_no_tolerance and self._loses_precision(chosen)

    @contextlib.contextmanager
    def _in_graphs(self, chosen: Sequence[TunedModule]) -> Iterator[Callable[[], list[str]]]:
        """Yields a function that says why calls ran in PyTorch since it was last asked."""
        release_memory()
        fallbacks: list[str] = []

        def take_fallbacks() -> list[str]:
            taken = fallbacks.copy()
            fallbacks.clear()
            return taken

        def proxy(tuned: TunedModule) -> Proxy:
            recording, context = self._tried[tuned.path]

            def on_fallback(reason: str) -> None:
                fallbacks.append(reason)
                if reason == CHANGED_STATE:  # The other reasons show in the graphs' contracts.
                    self._notes.setdefault(tuned.path, []).append(_gap_note(tuned.path, reason))

            return Proxy(recording.module, open_routes(tuned, context.target), context.classes, on_fallback)

        with installed(list(map(proxy, chosen))), guarding_probes():
            yield take_fallbacks

    def _tolerance(self, chosen: Sequence[TunedModule]) -> Tolerance:
        precisions = [*self._own_precisions, *(tuned.precision for tuned in chosen)]
        return tolerance_for(precisions, self._options.rtol, self._options.atol)
