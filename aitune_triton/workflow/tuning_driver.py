"""The first half of a build: from a loaded model to proven graphs."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..backends.precisions import FULL_PRECISION
from ..backends.target import Target
from ..capture.loading.declared import Declared
from ..capture.loading.held_out import evaluate_in_pytorch
from ..capture.recording.adapters import StatefulSteps
from ..capture.recording.module_bounds import apply_declared
from ..capture.recording.recorder import record_modules
from ..capture.survey.surveyor import survey_model
from ..checks.evaluation import Evaluation
from ..emit.signature import require_fitting_api, require_known_api
from ..host.machine import release_memory, threads_that_sleep
from ..records.capture import Recording
from ..records.inspection import Inspection
from ..records.options import BuildOptions
from ..records.survey import Survey
from ..records.tuning import Tuning
from ..records.user_model import UserModel
from ..runtime.graphs.gpu_settings import working_on
from ..runtime.graphs.index_guard import guarding_probes
from ..runtime.pipeline import Pipeline
from ..runtime.values.limits import MAX_IN_FLIGHT
from ..runtime.values.streams import responses_in
from ..tuning.cache import BuildCache, NoCache
from ..tuning.context import TuningContext
from ..tuning.ensemble_obstacles import why_no_ensemble
from ..tuning.layout_choice import SurveyedModel, gives_pytorchs_answers, tune_for_serving
from .advice import early_advice
from .half_checkpoints import computing_in_fp32
from .loading import inspect_calls
from .stopwatch import Stopwatch

logger = logging.getLogger(__name__)

_INSPECTED_CALLS = 4


@dataclass(frozen=True)
class Tuned:
    """The result of the first half of a build: the survey, the modules' times and the proven graphs."""

    survey: Survey
    inspection: Inspection
    tuning: Tuning
    cache: NoCache
    evaluation: Evaluation | None
    advice: tuple[str, ...]
    """The warnings that were given at the start."""
    seconds_in_pytorch: float
    """About what one sample takes on a quiet machine."""


def tune_model(model: UserModel, options: BuildOptions, target: Target, scratch: Path, stopwatch: Stopwatch) -> Tuned:
    with working_on(target.device), threads_that_sleep():
        return _tune(model, options, target, scratch, stopwatch)


def _tune(model: UserModel, options: BuildOptions, target: Target, scratch: Path, stopwatch: Stopwatch) -> Tuned:
    """Surveys the model, times its modules, runs `accuracy_gate` in PyTorch, and tunes or takes the cached graphs."""
    require_known_api(model.api, model.sampling_rate)
    scratch.mkdir()
    model, precision_notes = computing_in_fp32(model, target)
    cache = BuildCache(model, options.tuning) if options.cache else NoCache()
    for note in precision_notes:
        logger.info(note)
    for warning in (advice := tuple(early_advice(model.pipeline, target))):
        logger.warning(warning)
    with stopwatch.stage("record", "Running the samples, and probing around them"), guarding_probes():
        survey, declared = survey_model(model, options.tuning, cache, options.perf, options.searches)
    logger.info("  PyTorch answered %s requests", len(survey.calls))
    interface = survey.interface
    require_fitting_api(interface)
    with stopwatch.stage("inspect", "Timing the modules"):
        samples = [call.request for call in survey.calls if call.is_sample]
        samples = responses_in(max(samples, key=len)) if interface.has_sequences else samples
        calls = [model.pipeline.arguments(request, interface) for request in samples]
        depths = range(options.tuning.max_depth + 1)
        iterations = max(len(calls), _INSPECTED_CALLS)
        # By this thread's own time, the same modules are heavy on a busy machine.
        clock = time.thread_time if target.device == "cpu" else time.perf_counter
        inspection = inspect_calls(model, calls, iterations, 0, depths, clock)
    evaluation = None
    if model.accuracy_gate:
        calibrates = target.precisions != (FULL_PRECISION,)
        with stopwatch.stage("evaluate", "Running the samples of accuracy_gate"), guarding_probes():
            evaluation = evaluate_in_pytorch(model, model.accuracy_gate, survey, calibrates)

    steps = StatefulSteps(model.pipeline, survey)

    def record(pipeline: Pipeline, modules: Mapping[str, torch.nn.Module]) -> list[Recording]:
        recordings = record_modules(pipeline, steps.in_place_of(modules), interface, survey.calls, scratch)
        with guarding_probes():
            return [apply_declared(recording, declared, pipeline.classes) for recording in recordings]

    merged_rows = interface.max_batch_size if interface.merges else 1
    if interface.has_sequences:
        merged_rows = options.tuning.max_batch_size or MAX_IN_FLIGHT
    context = TuningContext(
        options.tuning,
        target,
        model.pipeline.classes,
        scratch,
        merged_rows,
        has_own_judge=model.accept is not None or evaluation is not None,
        is_raced_again=options.searches,
        joins_calls=survey.why_not_interleaved is None
        and 1 not in (interface.max_batch_size, options.tuning.max_batch_size),
        batch_requests=model.batch_requests,
        traces=cache if isinstance(cache, BuildCache) else None,
    )
    surveyed = SurveyedModel(model, survey, inspection, record, evaluation)
    obstacle = _declared_obstacle(declared) or why_no_ensemble(model, survey, options.tuning)
    requests = [call.request for call in survey.calls if not call.is_beyond]
    requests += [call.request for call in evaluation.calls] if evaluation else []

    def tune() -> Tuning:
        return replace(tune_for_serving(surveyed, context, obstacle), adapters=steps.adapters)

    def still_holds(earlier: Tuning) -> bool:
        return not earlier.adapters and gives_pytorchs_answers(surveyed, context, earlier)

    with stopwatch.stage("tune", "Tuning"), steps:
        tuning = cache.tuning(
            (
                requests,
                merged_rows,
                obstacle,
                options.searches,
                context.joins_calls,
                [b.name for b in target.every_backend],
            ),
            scratch,
            tune,
            still_holds,
        )
    release_memory()
    tuning = replace(tuning, notes=(*precision_notes, *tuning.notes))
    return Tuned(survey, inspection, tuning, cache, evaluation, advice, inspection.total_execution_time / iterations)


def _declared_obstacle(declared: Declared) -> str | None:
    inner = next((path for path in declared.modules if path is not None), None)
    return inner and f"dynamic_shapes sets sizes for {inner!r}, where an ensemble takes them from the inputs of run"
