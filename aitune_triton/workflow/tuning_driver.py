"""The first half of a build: from a loaded model to proven graphs."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from ..backends.target import Target
from ..capture.loading.declared import Declared
from ..capture.recording.module_bounds import apply_declared
from ..capture.recording.recorder import record_modules
from ..capture.survey.surveyor import survey_model
from ..records.capture import Recording, Survey, UserModel
from ..records.inspection import Inspection
from ..records.options import BuildOptions
from ..records.tuning import Tuning
from ..runtime.pipeline import Pipeline
from ..tuning.cache import TuningCache
from ..tuning.module_tuner import TuningContext
from ..tuning.search import Search
from .loading import inspect_calls

logger = logging.getLogger(__name__)

_INSPECTED_CALLS = 4


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def stage(self, name: str, doing: str) -> Iterator[None]:
        logger.info(doing)
        start = time.monotonic()
        yield
        self.seconds[name] = time.monotonic() - start


@dataclass(frozen=True)
class Tuned:
    survey: Survey
    inspection: Inspection
    tuning: Tuning


def tune_model(model: UserModel, options: BuildOptions, target: Target, scratch: Path, stopwatch: Stopwatch) -> Tuned:
    scratch.mkdir()
    cache = TuningCache(model, options.tuning) if options.cache else None
    with stopwatch.stage("record", "Running the samples, and probing around them"):
        search = cache.batch_size if cache else _search_afresh
        survey, declared = survey_model(model, options.tuning, search if options.perf else None)
    with stopwatch.stage("inspect", "Timing the modules"):
        calls = [model.pipeline.arguments(call.request, survey.interface) for call in survey.calls if call.is_sample]
        depths = range(options.tuning.max_depth + 1)
        inspection = inspect_calls(model, calls, max(len(calls), _INSPECTED_CALLS), 1, depths)
    with stopwatch.stage("tune", "Tuning"):
        merged_rows = survey.interface.max_batch_size if survey.interface.merges else 1
        classes, has_accept = model.pipeline.classes, model.accept is not None
        context = TuningContext(
            options.tuning, target, classes, scratch, merged_rows, has_accept, is_raced_again=options.searches
        )

        def tune() -> Tuning:
            return _search(model, survey, declared, inspection, context)

        tuning = cache.tuning((survey.interface, survey.calls, options.searches), scratch, tune) if cache else tune()
    return Tuned(survey, inspection, tuning)


def _search_afresh(_: object, search: Callable[[], int]) -> int:
    return search()


def _search(
    model: UserModel, survey: Survey, declared: Declared, inspection: Inspection, context: TuningContext
) -> Tuning:
    def record(pipeline: Pipeline, modules: Mapping[str, torch.nn.Module]) -> list[Recording]:
        recordings = record_modules(pipeline, modules, survey.interface, survey.calls, context.scratch)
        return [apply_declared(recording, declared, context.classes) for recording in recordings]

    inner = next((path for path in declared.modules if path is not None), None)
    obstacle = inner and f"dynamic_shapes sets sizes for {inner!r}, where an ensemble takes them from the inputs of run"
    return Search(model, survey, inspection, context, record).run(obstacle)
