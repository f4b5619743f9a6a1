"""The main job: inspect, record, tune, search, emit, validate, publish."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..backends.base import Backend
from ..backends.target import choose_target
from ..checks.comparison import Judge
from ..emit.publish import publish
from ..emit.repository import Emitter, Naming
from ..emit.staging import require_writable, staging_beside
from ..emit.versions import kept_versions, require_free, require_same_interface
from ..errors import CheckFailedError
from ..host.devices import device_of
from ..host.machine import usable_cores
from ..perf.placement import Choices, is_mostly_tuned
from ..records.manifest import REPORT_FILE, Manifest
from ..records.options import BuildOptions, Layout
from ..records.report import Report
from ..records.settings import ServingSettings
from ..records.user_model import UserModel
from ..report.files import file_for_a_failure, remove_failure_beside, report_file, require_own_reports, write_reports
from ..runtime.values.storage import write_json
from ..server.lifetime import running_server
from ..server.programs import fetch_perf_analyzer, fetch_server
from .build_report import Draft
from .live_run import LiveRun
from .serving_choice import choose_settings
from .stopwatch import Stopwatch
from .tuning_driver import Tuned, tune_model


class Build:
    """One build, from its options to a published repository."""

    def __init__(self, options: BuildOptions, table: Sequence[Backend]) -> None:
        """Fails on all that can be known before the model is loaded."""
        require_writable(options.out, "--out")
        require_writable(options.report_dir, "--report-dir")
        require_free(options.out, options.name, [options.name])
        self.report_file = report_file(options.report_dir, options.name, options.out)
        require_own_reports(self.report_file)
        self._kept = kept_versions(options.out, options.name, options.model_version)
        self._options = _beside(options, self._kept)
        self._target = choose_target(options.tuning, table)
        self._table = table
        self._stopwatch = Stopwatch()
        fetch_server(options.programs.tritonserver)
        if options.perf:
            fetch_perf_analyzer(options.programs.perf_analyzer)

    def run(self, model: UserModel) -> Report:
        """Tunes the model, writes its repository aside, checks that on a live server, and publishes it."""
        options, stage = self._options, self._stopwatch.stage
        model_device = device_of(found.module for found in model.pipeline.modules.values())
        self._target = choose_target(options.tuning, self._table, model_device)
        version = options.model_version or 1
        naming = Naming(options.name, version, "" if version == 1 else f"v{version}__")
        with staging_beside(options.out) as scratch:
            tuned = tune_model(model, options, self._target, scratch / "tuning", self._stopwatch)
            tuned = _accepting_as_many_rows(tuned, self._kept)
            survey, tuning = tuned.survey, tuned.tuning
            require_same_interface(self._kept, survey.interface)
            judge = Judge(
                survey.interface, None if tuning.is_gated else tuning.tolerance, model.accept, model.pipeline.classes
            )
            held_out = tuned.evaluation.calls if tuned.evaluation else ()
            with stage("save", "Saving the model"):
                mostly_tuned = is_mostly_tuned(tuned.inspection, tuning)
                emitter = Emitter(scratch, model, survey, tuning, self._target, mostly_tuned)
            choices = self._choices(tuned, model)
            found = choose_settings(tuned, choices, emitter, judge, options, scratch / "trials", self._stopwatch)
            found = replace(found, settings=_as_asked(found.settings, options))
            with stage("emit", "Writing the repository"):
                staged = scratch / "new"
                emitted = emitter.write(staged, naming, found.settings, held_out)

            def write_baseline(folder: Path, name: str) -> None:
                emitter.write_models(folder, Naming(name), choices.baseline())

            draft = Draft(options, model, tuned, choices, found, emitter.bundle, emitted, self._kept)
            report = draft.report(self._stopwatch.seconds, self._table)
            live = LiveRun(report, options, tuned, judge, self._stopwatch, write_baseline)
            self._prove(live, staged, emitted.manifest)
            report = replace(live.report, notes=(*live.report.notes, *tuned.cache.notes))

            def with_report(folder: Path, manifest: Manifest) -> Manifest:
                write_json(folder / manifest.folder / REPORT_FILE, replace(report, repository="", usage=None))
                return manifest

            def write_bridge(folder: Path) -> Manifest:
                bridge = replace(naming, part_prefix=f"{naming.part_prefix}next__")
                return with_report(folder, emitter.write(folder, bridge, found.settings, held_out).manifest)

            manifest = with_report(staged, emitted.manifest)
            start = functools.partial(running_server, given=options.programs.tritonserver, table=self._table)
            publish(staged, options.out, manifest, options.model_version, write_bridge, start)
        write_reports(report, self.report_file)
        remove_failure_beside(self.report_file)
        return report

    def _choices(self, tuned: Tuned, model: UserModel) -> Choices:
        fixed = self._kept[-1].settings if self._kept else None
        options, cores = self._options, usable_cores()
        return Choices(
            tuned.tuning, options.tuning, self._target, cores, tuned.survey, fixed, model.batch_requests, options.perf
        )

    def _prove(self, live: LiveRun, staged: Path, manifest: Manifest) -> None:
        try:
            live.run(staged, manifest, self._table)
        except CheckFailedError as error:
            file = file_for_a_failure(self.report_file)
            write_reports(replace(live.report, failure=f"Not published. {error}", usage=None), file)
            raise CheckFailedError(f"{error}\nNothing was published. See {file.with_suffix('.md')}.") from None


def _as_asked(settings: ServingSettings, options: BuildOptions) -> ServingSettings:
    if options.instances not in (None, settings.instances):
        assert options.instances is not None
        settings = replace(settings, instances=options.instances, threads=max(1, usable_cores() // options.instances))
    return replace(settings, time_limit=options.time_limit, max_queue=options.max_queue)


def _accepting_as_many_rows(tuned: Tuned, kept: list[Manifest]) -> Tuned:
    if not kept:
        return tuned
    interface = replace(tuned.survey.interface, most_rows=kept[-1].interface.most_rows)
    return replace(tuned, survey=replace(tuned.survey, interface=interface))


def _beside(options: BuildOptions, kept: list[Manifest]) -> BuildOptions:
    """Makes a version that can be served beside the others: a glue, with their largest batch."""
    if options.model_version is None or any(manifest.settings.layout == Layout.ENSEMBLE for manifest in kept):
        return options
    tuning = options.tuning
    rows = tuning.max_batch_size or (kept[-1].interface.max_batch_size if kept else None) or None
    layout = Layout.GLUE if tuning.layout == Layout.AUTO else tuning.layout
    return replace(options, tuning=replace(tuning, layout=layout, max_batch_size=rows))
