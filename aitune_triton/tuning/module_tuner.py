"""Tunes one module: exports it, proves each candidate, and ranks those that are right."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends.precisions import tolerance_for
from ..backends.target import Candidate, Target
from ..errors import AttemptFailedError, NotRunError
from ..records.capture import Recording
from ..records.inspection import display_path
from ..records.options import Strategy, TuneOptions
from ..records.tolerance import Tolerance
from ..records.tuning import Attempt, Status, TunedGraph, TunedModule
from ..runtime.dispatch.guard import Guard
from ..runtime.values.class_names import ClassTable
from ..runtime.values.dtypes import own_precision
from .graph_choice import GraphChooser, WholeRun
from .proof import Export, realize
from .race import TimedCandidate, busiest_call, race, rank, speedup
from .replay import Replayer, open_graph

logger = logging.getLogger(__name__)

PYTORCH = "torch"
_CALL_FROM_GLUE_SECONDS = 1e-3
_ENSEMBLE_STEP_SECONDS = 4e-4
_NEAR_TIE = 1.2


@dataclass(frozen=True)
class TuningContext:
    options: TuneOptions
    target: Target
    classes: ClassTable
    scratch: Path
    merged_rows: int
    """The most rows of different requests that one call can hold."""
    has_accept: bool = False
    is_served: bool = True
    is_raced_again: bool = False
    """A search on the live server follows, and is the better judge of a near tie with PyTorch."""


@dataclass(frozen=True)
class ModuleResult:
    ranked: Sequence[TunedModule]
    """Those that are right and beat PyTorch, the best first."""
    attempts: Sequence[Attempt]
    reason: str | None = None
    """Why there is none."""
    lost_race: bool = False
    gaps: Sequence[str] = ()


class ModuleTuner:
    def __init__(self, recording: Recording, context: TuningContext, whole_run: WholeRun | None = None) -> None:
        self._recording = recording
        self._context = context
        self._whole_run = whole_run
        self._replayer = Replayer(recording.module, context.classes, sees_arguments=whole_run is None)
        self._candidates = context.target.candidates(own_precision(recording.module))
        self._realized: dict[tuple[int, Candidate], tuple[TunedGraph, float] | AttemptFailedError] = {}
        self._exports: list[Export] = []

    def tune(self) -> ModuleResult:
        path, context = self._recording.path, self._context
        if self._recording.obstacle:
            return ModuleResult(
                (), [Attempt(path, "export", Status.NOT_RUN, self._recording.obstacle)], self._recording.obstacle
            )
        logger.info("Exporting %s", display_path(path))
        cover = GraphChooser(
            self._recording, context.classes, context.target.release, context.scratch, self._prove, self._whole_run
        )
        try:
            cover.find()
        except AttemptFailedError as error:
            return ModuleResult((), [Attempt(path, "export", Status.FAILED, str(error))], str(error))
        paths = [piece.path for export in cover.exports for piece in export.pieces]
        self._candidates = [c for c in self._candidates if not c.conversion or any(map(c.conversion.could_help, paths))]
        right: dict[str, TunedModule] = {}
        attempts: dict[str, Attempt] = {}
        ranked: list[TunedModule] = []
        for candidate in self._candidates:
            if ranked:
                attempts[candidate.name] = Attempt(
                    path, candidate.name, Status.NOT_RUN, "an earlier one is right and faster"
                )
                continue
            try:
                if (
                    candidate.conversion
                    and not candidate.loses_precision
                    and (plain := right.get(replace(candidate, conversion=None).name))
                ):
                    self._require_promising(candidate, plain, cover.exports)
                right[candidate.name] = self._variant(cover.exports, candidate)
            except AttemptFailedError as error:
                status = Status.NOT_RUN if isinstance(error, NotRunError) else Status.FAILED
                attempts[candidate.name] = Attempt(path, candidate.name, status, str(error))
            else:
                if context.options.strategy == Strategy.FIRST:
                    ranked = self._rank({candidate.name: right[candidate.name]}, cover.exports, attempts)
        if right and context.options.strategy != Strategy.FIRST:
            ranked = self._rank(right, cover.exports, attempts)
        in_order = [attempts[candidate.name] for candidate in self._candidates]
        reason = None if ranked else "no candidate is clearly faster than PyTorch" if right else in_order[0].reason
        return ModuleResult(ranked, in_order, reason, bool(right) and not ranked, tuple(dict.fromkeys(cover.gaps)))

    def _require_promising(self, candidate: Candidate, plain: TunedModule, exports: Sequence[Export]) -> None:
        """Fusions often gain nothing, and timing one call is far cheaper than proving them all."""
        place, call = busiest_call(exports)
        trial = [replace(exports[place], calls=[call], why_not_merged="it is a trial")]
        variants = (replace(plain, graphs=(plain.graphs[place],)), self._variant(trial, candidate))
        entrants = {variant.candidate: replace(self._entrant(variant), rows=[1]) for variant in variants}
        if rank(race(entrants, trial, self._replayer, self._context.target.device))[0] == plain.candidate:
            raise NotRunError(f"on the usual call, it is not clearly faster than {plain.candidate}")

    def _tolerance(self, candidate: Candidate) -> Tolerance | None:
        options = self._context.options
        if candidate.loses_precision and self._context.has_accept and options.rtol is options.atol is None:
            return None  # accept() speaks of whole answers, so only the check of those can apply it.
        return tolerance_for([candidate.precision], options.rtol, options.atol)

    def _realize(self, export: Export, candidate: Candidate) -> tuple[TunedGraph, float]:
        key, context = (id(export), candidate), self._context
        if key not in self._realized:
            self._exports.append(export)  # Its id must not be reused.
            logger.info("Checking %s as %s", display_path(self._recording.path), candidate.name)
            try:
                tolerance = self._tolerance(candidate)
                self._realized[key] = realize(
                    export, candidate, context.target, self._replayer, tolerance, context.scratch
                )
            except AttemptFailedError as error:
                self._realized[key] = type(error)(str(error))
        if isinstance(outcome := self._realized[key], AttemptFailedError):
            raise outcome
        return outcome

    def _prove(self, export: Export) -> None:
        """An export is good if some backend gets it right in the module's own precision."""
        failures = []
        for candidate in (candidate for candidate in self._candidates if not candidate.conversion):
            try:
                self._realize(export, candidate)
            except AttemptFailedError as error:
                failures.append(f"{candidate.name}: {error}")
            else:
                return
        raise AttemptFailedError("; ".join(failures))

    def _variant(self, exports: Sequence[Export], candidate: Candidate) -> TunedModule:
        graphs, errors = zip(*(self._realize(export, candidate) for export in exports), strict=True)
        path = self._recording.path
        return TunedModule(path, candidate.name, candidate.precision, graphs, candidate.mixes_rows, max(errors))

    def _rank(
        self, right: Mapping[str, TunedModule], exports: Sequence[Export], attempts: dict[str, Attempt]
    ) -> list[TunedModule]:
        target, costs = self._context.target, {}
        if target.races_pytorch or len(right) > 1:
            logger.info("Racing the candidates for %s", display_path(self._recording.path))
            entrants = {PYTORCH: TimedCandidate([self._replayer.in_pytorch] * len(exports), self._rows(merges=True))}
            costs = race(
                entrants | {name: self._entrant(v) for name, v in right.items()}, exports, self._replayer, target.device
            )
        field = {name: cost for name, cost in costs.items() if name != PYTORCH or target.races_pytorch}
        if PYTORCH in field and self._context.is_raced_again:
            field[PYTORCH] = [cost * _NEAR_TIE for cost in field[PYTORCH]]
        order = rank(field) if costs else list(right)
        winners = order[: order.index(PYTORCH)] if PYTORCH in order else order
        timed = {
            name: replace(v, speedup=speedup(costs[name], costs[PYTORCH]) if costs else None)
            for name, v in right.items()
        }
        for name, variant in timed.items():
            reason = "" if name == order[0] else f"not clearly faster than {order[0]}"
            attempts[name] = Attempt(variant.path, name, Status.PASSED, reason, variant.largest_error, variant.speedup)
        return [timed[name] for name in winners]

    def _rows(self, merges: bool) -> list[int]:
        options = self._context.options
        loads = [min(options.concurrency)] if options.strategy == Strategy.LATENCY else options.concurrency
        return [min(load, self._context.merged_rows) if merges else 1 for load in loads]

    def _entrant(self, variant: TunedModule) -> TimedCandidate:
        functions = [
            self._replayer.through(Guard(g.contract), open_graph(g.files, self._context.target)) for g in variant.graphs
        ]
        steps = len(variant.graphs[0].files) + 1
        overhead = steps * _ENSEMBLE_STEP_SECONDS if self._whole_run else _CALL_FROM_GLUE_SECONDS
        may_skip_hop = (
            self._context.options.allows_pytorch
            and self._context.target.backend(variant.graphs[0].files[0].backend).runs_in_glue
        )
        hops = self._context.is_served and not may_skip_hop
        return TimedCandidate(functions, self._rows(not variant.mixes_rows), overhead * hops)
