"""Tunes a model that is to be served: as an ensemble where that is provably right, else as a glue."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ..checks.comparison import Judge
from ..checks.evaluation import Evaluation
from ..errors import AituneError, AttemptFailedError, BadInputError, is_our_fault, summarize
from ..records.accuracy import Accuracy
from ..records.capture import Recording
from ..records.inspection import Inspection, ModuleInfo, display_path, heavy_modules
from ..records.options import PYTORCH, Layout, TuneOptions
from ..records.stored_calls import SEED, EntryCall
from ..records.survey import Survey
from ..records.tolerance import Tolerance
from ..records.tuning import Attempt, Tuning
from ..records.user_model import UserModel
from ..runtime.graphs.proxy import Proxy
from ..runtime.graphs.run_step import WHOLE_RUN, through_run_step
from ..runtime.graphs.stand_in import installed
from ..runtime.pipeline import Pipeline
from ..runtime.values.dtypes import own_precision
from .context import TuningContext
from .ensemble_obstacles import why_steps_share_state
from .goals import EnsembleGoal, Goal
from .replay import open_routes
from .search import ModuleSearch
from .whole_answers import Problem

logger = logging.getLogger(__name__)

Record = Callable[[Pipeline, Mapping[str, torch.nn.Module]], list[Recording]]


@dataclass(frozen=True)
class SurveyedModel:
    """A model, with what is known of it before it is tuned."""

    model: UserModel
    survey: Survey
    inspection: Inspection
    record: Record
    evaluation: Evaluation | None = None


@dataclass
class _Glue:
    """The subject of a search: the entry model, whose heavy modules are recorded by making the survey's calls."""

    surveyed: SurveyedModel
    options: TuneOptions
    pipeline: Pipeline
    seen: set[str] = field(default_factory=set)
    equal_share: float = 1

    def heavy_under(self, caller: str | None) -> list[ModuleInfo]:
        found = []
        for info in heavy_modules(self.surveyed.inspection, caller, self.options.min_share):
            if info.object_path not in self.seen:
                self.seen.add(info.object_path)
                found += [info] if info.depth >= self.options.min_depth else self.heavy_under(info.object_path)
        return found

    def record(self, heavy: Sequence[ModuleInfo]) -> list[Recording]:
        if not heavy:
            return []
        logger.info("Recording %s", ", ".join(display_path(info.object_path) for info in heavy[:4]))
        return self.surveyed.record(self.pipeline, {info.object_path: info.module for info in heavy})

    def parts_of(self, recordings: Sequence[Recording], context: TuningContext) -> list[Recording]:
        return self.record([info for recording in recordings for info in self.heavy_under(recording.path)])

    @property
    def own_score(self) -> float | None:
        return self.surveyed.evaluation.of_pytorch.score if self.surveyed.evaluation else None

    def accuracy(self) -> Accuracy | None:
        if (evaluation := self.surveyed.evaluation) is None:
            return None
        answers = []
        for call in evaluation.calls:
            try:
                answers.append(self.pipeline.answer(call.request, evaluation.interface, SEED))
            except Exception as error:  # It ran without the graphs, so it is not the user's.
                if isinstance(error, AituneError) or is_our_fault(error):
                    raise
                raise AttemptFailedError(f"on {call.origin}, {summarize(error)}") from error
        return evaluation.score(answers)

    def first_problem(self, tolerance: Tolerance | None, take_fallbacks: Callable[[], list[str]]) -> Problem | None:
        survey = self.surveyed.survey
        judge = Judge(survey.interface, tolerance, self.surveyed.model.accept, self.pipeline.classes)
        equal = 0
        for call in sorted(survey.calls, key=lambda call: call.is_beyond):
            try:
                difference = judge(call.answer, self.pipeline.answer(call.request, survey.interface, SEED))
                problem, equal = difference.problem, equal + (not difference.has_other_tokens)
            except Exception as error:
                if isinstance(error, AituneError) or is_our_fault(error):
                    raise
                problem = summarize(error)
            if problem := problem or self._refusal(call, take_fallbacks()):
                return Problem(f"on {call.origin}, {problem}", call.is_beyond)
        self.equal_share = equal / len(survey.calls)
        return None

    def _refusal(self, call: EntryCall, fallbacks: Sequence[str]) -> str | None:
        return None


class _Ensemble(_Glue):
    """The subject of a search for an ensemble: as `_Glue`, but a call that falls back to PyTorch would be refused."""

    goal: EnsembleGoal

    def parts_of(self, recordings: Sequence[Recording], context: TuningContext) -> list[Recording]:
        return []

    def _refusal(self, call: EntryCall, fallbacks: Sequence[str]) -> str | None:
        return fallbacks[0] if fallbacks and self.goal.needs(call.must_answer, call.is_beyond) else None


def tune_for_serving(surveyed: SurveyedModel, context: TuningContext, obstacle: str | None) -> Tuning:
    """Tunes the model as an ensemble or as a glue. `obstacle` is what the caller knows to rule out an ensemble."""
    options, pipeline = context.options, surveyed.model.pipeline
    glue = _Glue(surveyed, options, pipeline)
    heavy = glue.heavy_under(None)
    precisions = sorted({own_precision(found.module) for found in pipeline.modules.values()})
    reason = (
        ("--layout glue was given" if options.layout == Layout.GLUE else None)
        or (None if context.target.backends else f"only --backend {PYTORCH} was given")
        or (None if heavy else "no module is heavy at this --min-share and these depths")
        or obstacle
    )
    earlier: Sequence[Attempt] = ()
    if reason is None:
        search, reason = _try_ensemble(surveyed, context, heavy, precisions)
        if reason is None:
            return _tuning(search, context, Layout.ENSEMBLE, "a trace shows that the dataflow is static")
        earlier = search.attempts if WHOLE_RUN in search.left_in_pytorch else ()
    if options.layout == Layout.ENSEMBLE:
        raise BadInputError(f"This model cannot be an ensemble: {reason}. Use --layout auto or glue.")
    search = ModuleSearch(glue, options, precisions, Goal())
    if context.target.backends:
        search.run([(recording, context) for recording in glue.record(heavy)])
    else:
        search.left_in_pytorch |= {info.object_path: f"only --backend {PYTORCH} was given" for info in heavy}
    return _tuning(search, context, Layout.GLUE, reason, earlier)


def gives_pytorchs_answers(surveyed: SurveyedModel, context: TuningContext, tuning: Tuning) -> bool:
    """Tells whether graphs that an earlier build tuned still give PyTorch's answers."""
    pipeline, step = through_run_step(surveyed.model.pipeline)
    modules = {path: found.module for path, found in surveyed.model.pipeline.modules.items()} | {WHOLE_RUN: step}
    proxies = [
        Proxy(modules[tuned.path], open_routes(tuned, context.target), context.classes, lambda _: None)
        for tuned in tuning.modules
    ]
    with installed(proxies):
        glue = _Glue(surveyed, context.options, pipeline)
        if glue.first_problem(None if tuning.is_gated else tuning.tolerance, list):
            return False
        accuracy = glue.accuracy()
        return accuracy is None or accuracy.passed


def _try_ensemble(
    surveyed: SurveyedModel, context: TuningContext, heavy: Sequence[ModuleInfo], precisions: Sequence[str]
) -> tuple[ModuleSearch, str | None]:
    """Tunes all of `run` as one module. Returns the search, and why its result is no ensemble, if it is not."""
    pipeline, step = through_run_step(surveyed.model.pipeline)
    subject = _Ensemble(surveyed, context.options, pipeline)
    cut_at = {info.object_path: info.module for info in heavy}
    subject.goal = EnsembleGoal(cut_at, surveyed.survey, context.options.layout == Layout.ENSEMBLE)
    search = ModuleSearch(subject, context.options, precisions, subject.goal)
    logger.info("Recording all of run(), to see whether it can be an ensemble")
    search.run([(recording, context) for recording in surveyed.record(pipeline, {WHOLE_RUN: step})])
    if not search.chosen:
        return search, search.left_in_pytorch[WHOLE_RUN]
    (graph,) = search.chosen[0].graphs
    return search, why_steps_share_state(surveyed.model.pipeline, surveyed.survey, step, graph.contract.reads)


def _tuning(
    search: ModuleSearch, context: TuningContext, layout: Layout, reason: str, earlier: Sequence[Attempt] = ()
) -> Tuning:
    return Tuning(
        layout,
        reason,
        context.target.device,
        tuple(search.chosen),
        (*earlier, *search.attempts),
        search.left_in_pytorch,
        search.tolerance,
        (*context.target.notes, *search.notes),
        search.is_gated,
    )
