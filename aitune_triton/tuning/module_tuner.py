"""Tunes one module: exports it, proves each candidate, and ranks those that are right."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..backends.precisions import FULL_PRECISION, tolerance_for
from ..backends.target import Candidate
from ..errors import AttemptFailedError, DisagreementError, NotRunError
from ..export.sources import Source
from ..records.capture import Recording
from ..records.inspection import display_path
from ..records.options import PYTORCH, Strategy
from ..records.report import describe_ratio
from ..records.tolerance import Tolerance
from ..records.tuning import Attempt, Status, TunedModule
from ..runtime.graphs.cache_outputs import cache_outputs_of
from ..runtime.graphs.guard import Guard
from ..runtime.values.dtypes import own_precision
from .chunking_proof import with_chunkings
from .context import TuningContext
from .exported_graph import ExportedGraph
from .goals import Goal
from .graph_choice import GraphChooser
from .half_baseline import half_baseline
from .joining_proof import with_joinings
from .proof import Proof, compile_and_prove
from .race import TimedCandidate, busiest_calls, race, rank, speedup
from .replay import Function, Replayer, open_routes
from .state_choice import StateChooser
from .whole_answers import Verdict

logger = logging.getLogger(__name__)

_NEAR_TIE = 1.2


@dataclass(frozen=True)
class ModuleResult:
    """All that was learnt about one module."""

    ranked: Sequence[TunedModule]
    """Those that are right and beat PyTorch, the best first."""
    attempts: Sequence[Attempt]
    reason: str | None = None
    """Why there is none."""
    lost_race: bool = False
    gaps: Sequence[str] = ()
    """Why some calls stay in PyTorch."""
    has_a_trace: bool = False
    """Without one, no other backend could take it either."""


class ModuleTuner:
    """Exports one module, and proves and ranks its candidates.

    It remembers each proof, as the choice of graphs needs some before the candidates are compared.
    """

    def __init__(
        self,
        recording: Recording,
        context: TuningContext,
        goal: Goal,
        try_out: Callable[[TunedModule], Verdict] = lambda _: Verdict(),
    ) -> None:
        self._try_out = try_out
        self._recording = recording
        self._context = context
        self._goal = goal
        self._replayer = Replayer(recording.module, context.classes, goal.caller_sees_arguments)
        self._candidates = context.target.candidates(own_precision(recording.module))
        self._proofs: dict[tuple[ExportedGraph, Candidate], Proof | AttemptFailedError] = {}
        self._attempts: dict[Candidate, Attempt] = {}

    def tune(self) -> ModuleResult:
        """Exports the module's graphs, tries the candidates, and returns the ranking with every attempt.

        A module that gets no graph is not an error: the result says why.
        """
        path = self._recording.path
        obstacle = self._recording.obstacle or self._context.why_not_exported(self._recording)
        if obstacle:
            return ModuleResult((), [Attempt(path, "export", Status.NOT_RUN, obstacle)], obstacle)
        chooser = StateChooser(
            self._recording,
            lambda part: GraphChooser(part, self._context, self._goal, self._replayer, self._require_provable),
        )
        try:
            self._goal.check_recording(self._recording)
            graphs = chooser.choose()
        except AttemptFailedError as error:
            logger.info("  It gets no graph: %s", error)
            failed = Attempt(path, "export", Status.FAILED, str(error))
            return ModuleResult((), [failed], str(error), has_a_trace=chooser.has_a_trace)
        usual = [graph for graph in graphs if graph.is_usual]
        candidates = [candidate for candidate in self._candidates if _could_help(candidate, usual)]
        if winners := self._compare(candidates, usual):
            logger.info("Checking which calls of %s can be batched", display_path(path))
        joined = [with_joinings(tuned, usual, self._context.target) for tuned in winners]
        if self._context.is_served:
            joined = [with_chunkings(tuned, usual, self._context.target) for tuned in joined]
        ranked = [self._with_backups(tuned, graphs) for tuned in joined]
        attempts = list(self._attempts.values())
        lost_race = not ranked and any(attempt.status is Status.PASSED for attempt in attempts)
        reason = None if ranked else "no candidate is clearly faster than PyTorch" if lost_race else attempts[0].reason
        if (device := self._context.target.device) != "cpu" and own_precision(self._recording.module) == FULL_PRECISION:
            attempts += [half_baseline(path, usual, self._replayer, self._rows(merges=True), device)] if usual else []
        return ModuleResult(ranked, attempts, reason, lost_race, tuple(dict.fromkeys(chooser.gaps)), has_a_trace=True)

    def _compare(self, candidates: Sequence[Candidate], graphs: Sequence[ExportedGraph]) -> list[TunedModule]:
        """Proves the candidates in turn, and returns those that are right and not beaten by PyTorch, the best first.

        A candidate that is too inexact is followed by its gentler form. `Strategy.FIRST` stops at the first that wins.
        """
        takes_first = self._context.options.strategy == Strategy.FIRST
        proven: dict[Candidate, TunedModule] = {}
        ranked: list[TunedModule] = []
        waiting = list(candidates)
        while waiting:
            candidate, is_too_rough = waiting.pop(0), False
            self._attempts[candidate] = Attempt(self._recording.path, candidate.name, Status.PASSED)
            try:
                if ranked:
                    raise NotRunError("an earlier one is right and faster")
                self._require_promising(candidate, proven, graphs)
                proven[candidate] = self._tuned(graphs, candidate)
            except AttemptFailedError as error:
                status = Status.NOT_RUN if isinstance(error, NotRunError) else Status.FAILED
                self._amend(candidate, status=status, reason=str(error))
                is_too_rough = isinstance(error, DisagreementError)
            else:
                is_too_rough = not self._holds_end_to_end(candidate, proven[candidate])
                ranked = self._rank({candidate: proven[candidate]}, graphs) if takes_first else []
            if is_too_rough and candidate.gentler:
                waiting.insert(0, candidate.gentler)
        return self._rank(proven, graphs) if proven and not takes_first else ranked

    def _amend(self, candidate: Candidate, **changes: Any) -> None:
        self._attempts[candidate] = replace(self._attempts[candidate], **changes)

    def _holds_end_to_end(self, candidate: Candidate, tuned: TunedModule) -> bool:
        verdict = self._try_out(tuned)
        self._amend(candidate, score=verdict.score)
        if verdict.problem:
            self._amend(candidate, status=Status.FAILED, reason=f"end to end, {verdict.problem}")
        return verdict.problem is None

    def _require_promising(
        self, candidate: Candidate, proven: Mapping[Candidate, TunedModule], graphs: Sequence[ExportedGraph]
    ) -> None:
        """Raises `NotRunError` if a candidate is not worth a proof.

        That is so if time is up, if it would turn merging off, if it has no tolerance and its exact form has failed, if
        a decoder has its precision already, or if it keeps the precision and a short race shows no gain.
        """
        context = self._context
        if proven and context.why_time_is_up:
            raise NotRunError(context.why_time_is_up)
        merges_requests = context.is_served and (context.merged_rows > 1 or context.joins_calls)
        if candidate.mixes_rows and merges_requests:
            raise NotRunError("it takes its scale from the whole batch, and so would turn merging off")
        if self._tolerance(candidate) is None and self._attempts[candidate.exact].status is Status.FAILED:
            raise NotRunError(f"{candidate.exact.name} is wrong already")
        if candidate.loses_precision and any(cache_outputs_of(graph.contract) for graph in graphs):
            # Each further form would take minutes to calibrate, and a step waits for its weights in any of them.
            for earlier in proven:
                is_alike = (earlier.backend, earlier.precision) == (candidate.backend, candidate.precision)
                if is_alike and self._attempts[earlier].status is Status.PASSED:
                    raise NotRunError(f"{earlier.name} is accurate enough, and is the form that suits generation")
        if candidate.loses_precision or not (plain := proven.get(replace(candidate, conversion=None))):
            return
        # A change that keeps the precision often gains nothing, and timing a few calls is far cheaper than a proof.
        rows = self._timed(plain).rows
        place, calls = busiest_calls(graphs, rows)
        trial = [replace(graphs[place], calls=calls, why_not_merged="it is a trial")]
        both = (replace(plain, graphs=(plain.graphs[place],)), self._tuned(trial, candidate))
        timed = {tuned.candidate: replace(self._timed(tuned), rows=rows) for tuned in both}
        if rank(race(timed, trial, self._replayer, self._context.target.device))[0] == plain.candidate:
            reason = f"on the usual calls, it is not clearly faster than {plain.candidate}"
            logger.info("  Dropped: %s", reason)
            raise NotRunError(reason)

    def _tolerance(self, candidate: Candidate) -> Tolerance | None:
        options = self._context.options
        if candidate.loses_precision and self._context.has_own_judge and options.rtol is options.atol is None:
            return None  # That speaks of whole answers, so only the check of those can apply it.
        return tolerance_for([candidate.precision], options.rtol, options.atol)

    def _proof(self, graph: ExportedGraph, candidate: Candidate) -> Proof:
        """Compiles a graph as a candidate and proves it, or raises `AttemptFailedError`. It remembers the outcome."""
        key, context, tolerance = (graph, candidate), self._context, self._tolerance(candidate)
        if key not in self._proofs:
            if refusal := context.refusals.reason(candidate.backend.name, self._recording):
                raise NotRunError(refusal)
            logger.info("Checking %s as %s", display_path(self._recording.path), candidate.name)
            try:
                self._proofs[key] = proof = compile_and_prove(
                    self._as_far_as_exact(graph, candidate),
                    candidate,
                    context.target,
                    self._replayer,
                    tolerance,
                    context.scratch,
                    self._goal.is_ensemble,
                )
                verdict = "agrees with PyTorch" if tolerance else "has the form of PyTorch's results"
                logger.info("  It %s (largest error %.2g)", verdict, proof.largest_error)
            except AttemptFailedError as error:
                logger.info("  No: %s", error)
                self._proofs[key] = type(error)(str(error))  # Without its traceback, which holds sessions open.
                if not candidate.conversion:
                    context.refusals.note(candidate.backend.name, self._recording, error)
        if isinstance(outcome := self._proofs[key], AttemptFailedError):
            raise outcome
        return outcome

    def _as_far_as_exact(self, graph: ExportedGraph, candidate: Candidate) -> ExportedGraph:
        """Holds a lower precision to the sizes at which full precision was right.

        Its own tolerance may hide a fault.
        """
        exact = self._proofs.get((graph, candidate.exact)) if candidate.loses_precision else None
        if not isinstance(exact, Proof):
            return graph
        takes = Guard(exact.graph.contract).takes
        return replace(graph, contract=exact.graph.contract, calls=[call for call in graph.calls if takes(call.sizes)])

    def _require_provable(self, graph: ExportedGraph) -> None:
        self._first_proof(graph, [candidate for candidate in self._candidates if not candidate.conversion])

    def _first_proof(self, graph: ExportedGraph, candidates: Sequence[Candidate]) -> Proof:
        failures = []
        for candidate in candidates:
            try:
                return self._proof(graph, candidate)
            except AttemptFailedError as error:
                failures.append(f"{candidate.name}: {error}")
        raise AttemptFailedError("; ".join(failures))

    def _tuned(self, graphs: Sequence[ExportedGraph], candidate: Candidate) -> TunedModule:
        proofs = [self._proof(graph, candidate) for graph in graphs]
        reason = next(filter(None, (file.why_only_in_glue for file in proofs[0].graph.files)), None)
        if reason and not self._goal.is_optional:
            raise AttemptFailedError(f"it runs only in a glue, as {reason}")
        return TunedModule(
            self._recording.path,
            candidate.name,
            candidate.precision,
            tuple(proof.graph for proof in proofs),
            candidate.mixes_rows,
            max(proof.largest_error for proof in proofs),
            within_samples=tuple(proof.within_samples for proof in proofs if proof.within_samples),
        )

    def _with_backups(self, tuned: TunedModule, graphs: Sequence[ExportedGraph]) -> TunedModule:
        """Adds graphs for the sizes and machines that the candidate's own leave, from the first backend for all."""
        first = tuned.graphs[0].files[0]
        backend = self._context.target.backend(first.backend)
        unlimited = [c for c in self._candidates if not c.conversion and not c.backend.has_size_profiles]
        others = [candidate for candidate in unlimited if candidate.backend is not backend]
        if not unlimited or self._goal.most_graphs <= 1:
            return tuned
        backups = []
        for graph in graphs:
            is_limited = first.needs is not None or (backend.has_size_profiles and bool(graph.axes))
            candidates = others if graph.is_usual else unlimited
            if candidates and (is_limited or not graph.is_usual):
                try:
                    backups.append(self._first_proof(graph, candidates).graph)
                except AttemptFailedError as error:
                    logger.warning("What the graphs of %s do not take stays in PyTorch: %s", tuned.candidate, error)
        return replace(tuned, graphs=(*tuned.graphs, *backups))

    def _rank(self, proven: Mapping[Candidate, TunedModule], graphs: Sequence[ExportedGraph]) -> list[TunedModule]:
        """Times the proven candidates, and returns them best first.

        Those that failed end to end are timed too, so that the report can show what accuracy costs.
        """
        target, costs = self._context.target, {}
        races_pytorch = target.races_pytorch and self._goal.is_optional
        if races_pytorch or len(proven) > 1:
            logger.info("Timing %s in PyTorch and in each candidate", display_path(self._recording.path))
            in_pytorch = [self._replayer.at_full_speed] * len(graphs)
            timed = {PYTORCH: TimedCandidate(lambda: in_pytorch, self._rows(self._context.batch_requests))}
            timed |= {tuned.candidate: self._timed(tuned) for tuned in proven.values()}
            costs = race(timed, graphs, self._replayer, target.device)
        right = [candidate.name for candidate in proven if self._attempts[candidate].status is Status.PASSED]
        field = {name: cost for name, cost in costs.items() if name in right or (name == PYTORCH and races_pytorch)}
        if PYTORCH in field and self._context.is_raced_again:
            field[PYTORCH] = [cost * _NEAR_TIE for cost in field[PYTORCH]]
        order = rank(field) if costs else right
        by_name = {}
        for candidate, tuned in proven.items():
            name = candidate.name
            self._amend(candidate, largest_error=tuned.largest_error)
            by_name[name] = self._with_speed(candidate, tuned, costs) if costs else tuned
            if name in right and name != order[0]:
                self._amend(candidate, reason=f"not clearly faster than {order[0]}")
        return [by_name[name] for name in (order[: order.index(PYTORCH)] if PYTORCH in order else order)]

    def _with_speed(self, candidate: Candidate, tuned: TunedModule, costs: Mapping[str, list[float]]) -> TunedModule:
        gain = speedup(costs[candidate.name], costs[PYTORCH])
        where = "on one core" if self._context.target.device == "cpu" else "on the GPU"
        if self._timed(tuned).rows != self._rows(self._context.batch_requests):
            where += ", with the gain from batching"
        logger.info("  %s: %s times PyTorch's speed %s", candidate.name, describe_ratio(gain.median, gain.range), where)
        self._amend(candidate, speedup=gain.median, speedup_range=gain.range)
        return replace(tuned, speedup=gain.median)

    def _rows(self, merges: bool) -> list[int]:
        options = self._context.options
        loads = [min(options.concurrency)] if options.strategy == Strategy.LATENCY else options.concurrency
        return [min(load, self._context.merged_rows) if merges else 1 for load in loads]

    def _timed(self, tuned: TunedModule) -> TimedCandidate:
        context, files = self._context, tuned.graphs[0].files

        def open_functions() -> list[Function]:
            routes = open_routes(tuned, context.target)
            return [self._replayer.through(Guard(contract), run) for contract, run in routes]

        may_skip_hop = context.target.may_run_in_glue(files[0], context.options)
        overhead = self._goal.hop_seconds(len(files)) if context.is_served and not may_skip_hop else 0
        is_batched = any(graph.files[0].max_batch_size for graph in tuned.graphs)
        return TimedCandidate(open_functions, self._rows(is_batched or context.batch_requests), overhead)


def _could_help(candidate: Candidate, graphs: Sequence[ExportedGraph]) -> bool:
    sources = [graph.sources.get(candidate.backend.source) for graph in graphs]
    paths = [piece.path for source in sources if isinstance(source, Source) for piece in source.pieces]
    return candidate.conversion is None or any(map(candidate.conversion.could_help, paths))
