"""The main job: inspect, record, tune, emit, validate, publish."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ..capture.declared import Declared
from ..capture.module_bounds import apply_declared
from ..capture.recorder import record_modules
from ..capture.survey import BatchSearch, survey_model
from ..comparison import Judge
from ..emit.publish import publish, require_free, require_writable, staging
from ..emit.repository import Emitted, write_repository
from ..errors import CheckFailedError
from ..machine import hardware, library_versions
from ..options import BuildOptions
from ..report.files import require_own_reports, write_reports
from ..results.capture import Recording, Survey, UserModel
from ..results.inspection import Inspection, module_rows
from ..results.report import Report
from ..results.tuning import Tuning
from ..runtime.pipeline import Pipeline
from ..tune.cache import TuningCache
from ..tune.candidates import choose_target
from ..tune.module_tuner import Setting
from ..tune.search import Search
from ..validate.answers import check_answers
from ..validate.compatibility import require_matching_plans
from ..validate.perf import measure
from ..validate.programs import fetch_perf_analyzer, fetch_server
from ..validate.server import running_server
from .loading import inspect_calls
from .verifying import require_right

logger = logging.getLogger(__name__)

_INSPECTED_CALLS = 6
_MOSTLY_TUNED = 0.8


class Build:
    def __init__(self, options: BuildOptions) -> None:
        """Fails on all that can be known before the model is loaded."""
        require_writable(options.out, "--out")
        require_writable(options.report_dir, "--report-dir")
        require_free(options.out, options.name, [options.name])
        require_own_reports(options.report_dir)
        self._options = options
        self._target = choose_target(options.tuning)
        self._seconds: dict[str, float] = {}
        fetch_server(options.programs.tritonserver)
        if options.perf:
            fetch_perf_analyzer(options.programs.perf_analyzer)

    def run(self, model: UserModel) -> Report:
        options = self._options
        cache = TuningCache(model, options.tuning) if options.cache else None
        with self._stage("record", "Running the samples, and probing around them"):
            search: BatchSearch = cache.batch_size if cache else _search_afresh
            survey, declared = survey_model(model, options.tuning, search if options.perf else None)
        with self._stage("inspect", "Timing the modules"):
            calls = [
                model.pipeline.arguments(c.request, survey.interface)
                for c in survey.calls
                if c.origin.startswith("sample")
            ]
            depths = range(options.tuning.max_depth + 1)
            inspection = inspect_calls(model, calls, max(len(calls), _INSPECTED_CALLS), 1, depths)
        with tempfile.TemporaryDirectory(prefix="aitune-tuning-") as folder, staging(options.out) as staged:
            with self._stage("tune", "Tuning"):

                def tune() -> Tuning:
                    return self._tune(model, survey, declared, inspection, Path(folder))

                tuning = cache.tuning((survey.interface, survey.calls), Path(folder), tune) if cache else tune()
            with self._stage("emit", "Writing the repository"):
                threads = _python_threads(inspection, tuning)
                emitted = write_repository(staged, options.name, model, survey, tuning, self._target.release, threads)
            self._report = self._first_report(model, survey, inspection, tuning, emitted)
            try:
                self._prove(staged, model, survey, emitted)
            except CheckFailedError as error:
                self._write_reports(failure=str(error))
                raise CheckFailedError(
                    f"{error}\nNothing was published. See {options.report_dir / 'report.md'}."
                ) from None
            publish(staged, options.out, emitted.manifest)
        return self._write_reports(failure=None)

    @contextlib.contextmanager
    def _stage(self, name: str, doing: str) -> Iterator[None]:
        logger.info(doing)
        start = time.monotonic()
        yield
        self._seconds[name] = time.monotonic() - start

    def _tune(
        self, model: UserModel, survey: Survey, declared: Declared, inspection: Inspection, scratch: Path
    ) -> Tuning:
        interface, classes = survey.interface, model.pipeline.classes

        def record(pipeline: Pipeline, modules: Mapping[str, torch.nn.Module]) -> list[Recording]:
            recordings = record_modules(pipeline, modules, interface, survey.calls, scratch)
            return [apply_declared(recording, declared, classes) for recording in recordings]

        merged_rows = interface.max_batch_size if interface.merges else 1
        setting = Setting(self._options.tuning, self._target, classes, scratch, merged_rows, model.accept is not None)
        inner = next((path for path in declared.modules if path is not None), None)
        obstacle = (
            inner and f"dynamic_shapes sets sizes for {inner!r}, where an ensemble takes them from the inputs of run"
        )
        return Search(model, survey, inspection, setting, record).run(obstacle)

    def _prove(self, staged: Path, model: UserModel, survey: Survey, emitted: Emitted) -> None:
        options, manifest = self._options, emitted.manifest
        require_matching_plans(manifest, options.programs.tritonserver)
        with contextlib.ExitStack() as stack:
            with self._stage("validate", "Checking the answers of a live Triton"):
                server = stack.enter_context(running_server(staged, options.programs.tritonserver))
                judge = Judge(survey.interface, manifest.tolerance, model.accept, model.pipeline.classes)
                validation = check_answers(server.url, manifest, survey.calls, judge)
            idle = [f"No checked request reached {name}." for name, count in validation.executions.items() if not count]
            self._report = replace(
                self._report, server=server.description, validation=validation, notes=(*self._report.notes, *idle)
            )
            require_right(validation)
            if options.perf:
                with self._stage("measure", "Measuring with perf_analyzer"):
                    loads = measure(
                        server.url, manifest, survey.calls, options.tuning.concurrency, options.programs.perf_analyzer
                    )
                self._report = replace(self._report, performance=loads)
        if budget := options.tuning.latency_budget:
            best = min(self._report.performance, key=lambda load: load.p95_ms)
            if best.p95_ms > budget:
                raise CheckFailedError(
                    f"Nothing meets the latency budget of {budget:g} ms. "
                    f"The best p95 reached is {best.p95_ms:.2f} ms, at concurrency {best.concurrency}."
                )
            over = [load for load in self._report.performance if load.p95_ms > budget]
            notes = [
                f"At concurrency {load.concurrency}, p95 is over the budget: {load.p95_ms:.2f} ms." for load in over
            ]
            self._report = replace(self._report, notes=(*self._report.notes, *notes))

    def _first_report(
        self, model: UserModel, survey: Survey, inspection: Inspection, tuning: Tuning, emitted: Emitted
    ) -> Report:
        release = self._target.release
        versions = {built_with["tensorrt"] for built_with in emitted.manifest.plans.values()}
        plan_notes = [
            f"The plans need TensorRT {version} exactly, and Triton {release.name} has a TensorRT "
            f"{release.tensorrt_major}. Build inside the image that will serve them."
            for version in versions
        ]
        return Report(
            name=self._options.name,
            repository=str(self._options.out),
            failure=None,
            layout=tuning.layout,
            layout_reason=tuning.layout_reason,
            triton_release=release.name,
            inputs=survey.interface.inputs,
            outputs=survey.interface.outputs,
            modules=module_rows(inspection),
            attempts=tuning.attempts,
            left_in_pytorch=tuning.left_in_pytorch,
            models=emitted.models,
            tolerance=tuning.tolerance,
            uses_accept=model.accept is not None,
            validation=None,
            performance=(),
            server="",
            notes=(*model.notes, *survey.notes, *tuning.notes, *plan_notes, *emitted.notes),
            seconds={},
            versions=library_versions(),
            hardware=hardware(),
        )

    def _write_reports(self, failure: str | None) -> Report:
        report = replace(self._report, failure=failure, seconds=self._seconds)
        write_reports(report, self._options.report_dir)
        return report


def _search_afresh(_: object, search: Callable[[], int]) -> int:
    return search()


def _python_threads(inspection: Inspection, tuning: Tuning) -> int:
    """Where the graphs do the work, PyTorch's idle threads would only spin on their cores. 0: its default."""
    tuned = {module.path for module in tuning.modules}
    share = sum(info.share for info in inspection.modules if info.object_path in tuned)
    untuned = sum(info.share for info in inspection.modules if info.parent is None) - share
    return int(tuning.layout == "ensemble" or (bool(tuned) and share >= _MOSTLY_TUNED * (share + untuned)))
