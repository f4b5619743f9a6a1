"""The main job: inspect, record, tune, search, emit, validate, publish."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..backends.base import Backend, versions_with
from ..backends.target import choose_target
from ..checks.comparison import Judge
from ..emit.publish import publish
from ..emit.repository import Emitted, Emitter, Naming
from ..emit.staging import require_writable, staging_beside
from ..emit.versions import kept_versions, require_free, require_same_interface
from ..errors import CheckFailedError
from ..host.devices import device_of
from ..host.machine import hardware, usable_cores
from ..perf.meter import Meter, usual_requests
from ..perf.placement import Choices, is_mostly_tuned
from ..perf.rounds import measure
from ..perf.serving_search import Found
from ..records.capture import UserModel
from ..records.inspection import display_path, module_rows
from ..records.manifest import REPORT_FILE, Manifest, read_versions
from ..records.options import BuildOptions, Layout
from ..records.releases import NEWEST_RELEASE
from ..records.report import Report
from ..records.settings import ServingSettings
from ..report.files import file_for_a_failure, remove_failure_beside, report_file, require_own_reports, write_reports
from ..report.usage import describe_usage
from ..runtime.values.storage import write_json
from ..server.lifetime import running_server
from ..server.programs import fetch_perf_analyzer, fetch_server
from ..validate.accuracy import with_accuracy
from ..validate.answers import check_answers, require_right
from ..validate.integrity import edited_configs
from .serving_choice import search_settings
from .tuning_driver import Stopwatch, Tuned, tune_model

_MEASURING_SECONDS = 45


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
        options, stage = self._options, self._stopwatch.stage
        model_device = device_of(found.module for found in model.pipeline.modules.values())
        self._target = choose_target(options.tuning, self._table, model_device)
        version = options.model_version or 1
        naming = Naming(options.name, version, f"v{version}__" * (version != 1))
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
            found = self._search(tuned, emitter, judge, model.batch_requests, scratch / "trials")
            found = replace(found, settings=_as_asked(found.settings, options))
            with stage("emit", "Writing the repository"):
                staged = scratch / "new"
                emitted = emitter.write(staged, naming, found.settings, held_out)
            self._report = self._first_report(model, tuned, found, emitted, emitter.notes)
            try:
                self._prove(staged, tuned, emitted.manifest, judge)
            except CheckFailedError as error:
                file = file_for_a_failure(self.report_file)
                write_reports(replace(self._report, failure=f"Not published. {error}", usage=None), file)
                where = file.with_suffix(".md")
                raise CheckFailedError(f"{error}\nNothing was published. See {where}.") from None

            def with_report(folder: Path, manifest: Manifest) -> Manifest:
                write_json(folder / manifest.folder / REPORT_FILE, replace(self._report, repository="", usage=None))
                return manifest

            def write_bridge(folder: Path) -> Manifest:
                bridge = replace(naming, part_prefix=f"{naming.part_prefix}next__")
                return with_report(folder, emitter.write(folder, bridge, found.settings, held_out).manifest)

            manifest = with_report(staged, emitted.manifest)
            start = functools.partial(running_server, given=options.programs.tritonserver, table=self._table)
            publish(staged, options.out, manifest, options.model_version, write_bridge, start)
        write_reports(self._report, self.report_file)
        remove_failure_beside(self.report_file)
        return self._report

    def _search(self, tuned: Tuned, emitter: Emitter, judge: Judge, batch_requests: bool, folder: Path) -> Found:
        options = self._options
        fixed = self._kept[-1].settings if self._kept else None
        choices = Choices(
            tuned.tuning, options.tuning, self._target, usable_cores(), tuned.survey, fixed, batch_requests
        )
        if not options.searches:
            return Found(choices.first())
        with self._stopwatch.stage("search", "Searching for the fastest way to serve it"):
            return search_settings(tuned, choices, emitter, judge, options, folder)

    def _prove(self, staged: Path, tuned: Tuned, manifest: Manifest, judge: Judge) -> None:
        options, stage, calls = self._options, self._stopwatch.stage, tuned.survey.calls
        with running_server(staged, options.programs.tritonserver, table=self._table) as server:
            entry = server.entry(manifest)
            with stage("validate", "Checking the answers of a live Triton"):
                validation = check_answers(entry, calls, judge)
                validation = with_accuracy(validation, entry, tuned.evaluation) if tuned.evaluation else validation
            self._report = replace(self._report, server=server.description, validation=validation)
            self._note([f"No checked request reached {name}." for name, n in validation.executions.items() if not n])
            require_right(validation)
            if options.perf:
                with stage("measure", "Measuring with perf_analyzer"):
                    requests = usual_requests(calls, manifest.interface.max_batch_size > 0)
                    meter = Meter(entry, requests, options.programs.perf_analyzer)
                    (loads,) = tuned.cache.measured(
                        "the measurement",
                        (manifest.settings, options.name, server.description, meter.inputs_digest),
                        lambda: measure([meter], options.tuning.concurrency, _MEASURING_SECONDS),
                    )
                self._report = replace(self._report, performance=loads, inputs_digest=meter.inputs_digest)
        reused = f"From the cache: {', '.join(tuned.cache.reused)}. --no-cache does them again."
        self._note([*([reused] if tuned.cache.reused else []), *tuned.cache.notes])
        if budget := options.tuning.latency_budget:
            best = min(self._report.performance, key=lambda load: load.p95_ms)
            if best.p95_ms > budget:
                raise CheckFailedError(
                    f"Nothing meets the latency budget of {budget:g} ms. "
                    f"The best p95 reached is {best.p95_ms:.2f} ms, at concurrency {best.concurrency}."
                )
            over = [load for load in self._report.performance if load.p95_ms > budget]
            self._note([f"At concurrency {o.concurrency}, p95 is over the budget: {o.p95_ms:.2f} ms." for o in over])

    def _note(self, notes: list[str]) -> None:
        self._report = replace(self._report, notes=(*self._report.notes, *notes))

    def _first_report(
        self, model: UserModel, tuned: Tuned, found: Found, emitted: Emitted, saving_notes: tuple[str, ...]
    ) -> Report:
        options, release, tuning, settings = self._options, self._target.release, tuned.tuning, found.settings
        notes = [*model.notes, *tuned.survey.notes, *tuning.notes, *saving_notes, *found.notes]
        notes += _notes_on_batching(tuned, settings)
        tied = [(self._target.backend(file.backend), file.built_with) for file in tuning.files if file.built_with]
        notes += dict.fromkeys(note for backend, facts in tied for note in backend.release_notes(facts, release))
        if any(self._target.backend(m.backend).platform for m in emitted.models if m.candidate and not m.in_process):
            notes.append("Triton runs a package with its own PyTorch. Build inside the image that will serve it.")
        if release.name > NEWEST_RELEASE:
            notes.append(
                f"Triton {release.name} is newer than any known here, and is taken to be like {NEWEST_RELEASE}."
            )
        edited = edited_configs(
            options.out, [v for v in read_versions(options.out / options.name) if v not in self._kept]
        )
        notes += [f"{name} had been edited, and was overwritten." for name in edited]
        replaced = {old.version for old in read_versions(options.out / options.name)} - {emitted.manifest.version}
        if replaced and options.model_version is None:
            notes.append(f"Versions {sorted(replaced)} were replaced too. --model-version keeps the others.")
        is_for_versions = options.model_version and options.tuning.layout == Layout.GLUE
        reason = "--model-version" if is_for_versions else tuning.layout_reason
        if settings.layout != tuning.layout:
            reason = "the dataflow is static, but the hops of an ensemble cost more than they gain"
            if any(map(self._target.prefers_a_glue, tuning.files)):
                reason = (
                    "the dataflow is static, but only a glue can pass over code that was compiled for another machine"
                )
        slower = {} if settings.uses_graphs else {m.path: "served, PyTorch is faster" for m in tuning.modules}
        return Report(
            name=options.name,
            version=emitted.manifest.version,
            layout=settings.layout,
            layout_reason=reason,
            settings=settings,
            triton_release=release.name,
            inputs=tuned.survey.interface.inputs,
            outputs=tuned.survey.interface.outputs,
            modules=module_rows(tuned.inspection),
            attempts=tuning.attempts,
            left_in_pytorch=tuning.left_in_pytorch | slower,
            models=emitted.models,
            trials=found.trials,
            gain_over_eager=found.gain_over_eager or {},
            tolerance=tuning.tolerance,
            uses_accept=model.accept is not None,
            notes=tuple(notes),
            seconds=self._stopwatch.seconds,
            versions=versions_with(self._table),
            hardware=hardware(),
            repository=str(options.out),
            graph_sizes={m.path: tuple(g.sizes for g in m.graphs) for m in tuning.modules if settings.uses_graphs},
            own_limits=tuned.survey.own_limits,
            usage=describe_usage(options.out, emitted.manifest, tuned.survey.calls),
            load_arguments=dict(model.load_arguments),
        )


def _notes_on_batching(tuned: Tuned, settings: ServingSettings) -> list[str]:
    if reason := tuned.survey.why_not_interleaved:
        return [f"Requests run one after the other, and their calls are not batched: {reason}."]
    modules = tuned.tuning.modules if settings.uses_graphs and settings.layout == Layout.GLUE else ()
    reasons = [(display_path(module.path), why) for module in modules for why in module.why_not_joined]
    return [f"Not all calls of {path} are batched with other requests': {why}." for path, why in reasons]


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
