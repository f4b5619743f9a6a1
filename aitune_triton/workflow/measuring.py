"""The `perf` job: measure a finished repository, and hold it to a baseline."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from ..backends.base import versions_with
from ..backends.table import BACKENDS
from ..checks.speed import MIN_ROUNDS
from ..emit.staging import require_writable
from ..errors import BadInputError, CheckFailedError
from ..host.machine import hardware
from ..perf.meter import Meter, usual_requests
from ..perf.regression import check_loads, check_pairs, most_favourable, percentage
from ..perf.rounds import measure
from ..records.manifest import CALLS_FILE, REPORT_FILE, read_stored
from ..records.options import PerfOptions, TuneOptions
from ..records.report import Check, Load, Report
from ..records.stored_calls import EntryCall, read_calls
from ..report.files import report_file, require_own_reports, write_reports
from ..report.usage import describe_usage
from ..runtime.specs import MAX_QUEUE_VARIABLE
from ..server.lifetime import Server, running_server
from ..server.programs import fetch_perf_analyzer
from ..validate.answers import check_answers, require_right
from .verifying import choose_entry, stored_judge

logger = logging.getLogger(__name__)

ProgressBar = Callable[[int], AbstractContextManager[Callable[[], None]]]
"""Given a number of steps, yields what to call after each."""

_ATTEMPTS = 3


class Measurement:
    """One run of `perf`, from its options to its reports."""

    def __init__(self, repository: Path, options: PerfOptions, progress_bar: ProgressBar) -> None:
        """Reads the entry, its stored calls and the baseline, checks the output paths, and fetches perf_analyzer.

        So bad input fails before any server starts.
        """
        self._repository = repository
        self._options = options
        self._progress_bar = progress_bar
        self._manifest = choose_entry(repository, options.name)
        self._baseline = _read_baseline(options.baseline) if options.baseline else None
        self._rival = choose_entry(options.against, self._manifest.name, or_only=True) if options.against else None
        self.report_file = report_file(options.report_dir, self._manifest.name, repository)
        if options.baseline == self.report_file:  # Else a second run would compare the regression with itself.
            self.report_file = report_file(options.report_dir / "perf", self._manifest.name, repository)
        self._calls = read_calls(repository / self._manifest.folder / CALLS_FILE)
        built = read_stored(repository / self._manifest.folder / REPORT_FILE, Report)
        earlier = (self._baseline or built).performance
        self._loads = options.concurrency or tuple(load.concurrency for load in earlier) or TuneOptions().concurrency
        if self._baseline and not {load.concurrency for load in earlier}.intersection(self._loads):
            counts = ",".join(str(load.concurrency) for load in earlier)
            raise BadInputError(f"The baseline has none of these loads. Give --concurrency {counts}.")
        self._report = replace(
            built,
            repository=str(repository),
            performance=(),
            hardware=hardware(),
            versions=versions_with(BACKENDS),
            usage=describe_usage(repository, self._manifest, self._calls),
        )
        require_writable(self.report_file.parent, "--report-dir")
        require_own_reports(self.report_file)
        if options.junit:
            require_writable(options.junit.parent, "--junit")
        fetch_perf_analyzer(options.programs.perf_analyzer)

    def run(self) -> Report:
        """Measures, and writes the report whatever happens to the server. A failure is in that report."""
        try:
            with contextlib.ExitStack() as stack:
                self._measure(list(self._meters(stack)))
        except CheckFailedError as error:
            self._report = replace(self._report, checks=(Check("served and measured", False, str(error)),))
        if failed := [f"{check.name}: {check.detail}" for check in self._report.checks if check.failed]:
            self._report = replace(self._report, failure="\n".join(failed))
        write_reports(self._report, self.report_file, self._options.junit)
        return self._report

    def _meters(self, stack: contextlib.ExitStack) -> Iterator[Meter]:
        options, manifest = self._options, self._manifest

        def start(repository: Path) -> Server:
            # perf_analyzer's clients wait for as long as it takes, and one refusal would end its run.
            unbounded = {MAX_QUEUE_VARIABLE: "0"}
            return stack.enter_context(running_server(repository, options.programs.tritonserver, (), unbounded))

        server = Server(options.url, f"the server at {options.url}") if options.url else start(self._repository)
        self._judge = stored_judge(self._repository, manifest)
        validation = check_answers(server.entry(manifest), self._samples(), self._judge)
        self._report = replace(self._report, server=server.description, validation=validation)
        require_right(validation)  # A fast wrong answer must not pass.
        requests = usual_requests(self._calls, manifest.interface.max_batch_size > 0)
        yield Meter(server.entry(manifest), requests, options.programs.perf_analyzer)
        if options.against and self._rival:
            yield Meter(start(options.against).entry(self._rival), requests, options.programs.perf_analyzer)

    def _samples(self) -> list[EntryCall]:
        return [call for call in self._calls if call.is_sample]

    def _measure(self, meters: Sequence[Meter]) -> None:
        """Measures the loads, checks them against the limits and the baseline or rival, and puts that in the report.

        While a check does not pass, it measures again, up to `_ATTEMPTS` times in all. A second meter is the rival's.
        """
        notes = [
            *self._differences_in_serving(),
            *self._differences_in_answers(meters[1:]),
            *self._differences(meters[0]),
        ]
        history: dict[str, list[Check]] = {}
        pairs: list[tuple[Load, Load]] = []
        limits = self._options.limits
        if self._baseline or self._rival:
            logger.info("Allowing a regression of %s", percentage(limits.max_regression))
        for attempt in range(_ATTEMPTS):
            if attempt:
                logger.info("A check did not pass; measuring again")
            with self._progress_bar(MIN_ROUNDS * len(self._loads) * len(meters)) as advance:
                loads, *rival = measure(meters, self._loads, self._options.max_time, advance)
            pairs += zip(loads, rival[0], strict=True) if rival else ()
            for check in check_loads(loads, self._baseline.performance if self._baseline else (), limits):
                history.setdefault(check.name, []).append(check)
            checks = [*check_pairs(pairs, limits.max_regression), *map(most_favourable, history.values())]
            if all(check.passed for check in checks):
                break
        notes += [
            f"Unstable at concurrency {load.concurrency}: its rounds disagree." for load in loads if not load.stable
        ]
        self._report = replace(
            self._report,
            performance=loads,
            earlier_performance=rival[0] if rival else self._baseline.performance if self._baseline else (),
            inputs_digest=meters[0].inputs_digest,
            checks=(Check("served and measured", True, "its answers are PyTorch's"), *checks),
            warnings=tuple(notes),
        )

    def _differences_in_serving(self) -> Iterator[str]:
        earlier = self._baseline or self._rival
        if earlier and earlier.settings != self._manifest.settings:
            before, now = vars(earlier.settings), vars(self._manifest.settings)
            changes = [f"{name} was {before[name]}, and is {now[name]}" for name in now if before[name] != now[name]]
            yield f"The two are not served alike: {'; '.join(changes)}."

    def _differences_in_answers(self, rivals: Sequence[Meter]) -> Iterator[str]:
        for rival in rivals:
            if failures := check_answers(rival.entry, self._samples(), self._judge, crowded=False).failures:
                yield f"The two repositories answer differently. The other one, on {failures[0]}."

    def _differences(self, meter: Meter) -> Iterator[str]:
        if (baseline := self._baseline) is None:
            return
        if baseline.hardware != self._report.hardware:
            yield f"The hardware differs: {baseline.hardware} in the baseline, {self._report.hardware} here."
        if baseline.inputs_digest != meter.inputs_digest:
            yield "The load differs: the baseline was measured on other inputs."
        if apart := {load.concurrency for load in baseline.performance}.symmetric_difference(self._loads):
            yield f"The load differs: concurrency {sorted(apart)} is on one side only, and is not compared."


def _read_baseline(path: Path) -> Report:
    baseline = read_stored(path, Report)
    figures = [f for load in baseline.performance for f in (load.throughput, load.p95_ms)]
    figures += [f for load in baseline.performance for f in (*load.throughput_rounds, *load.p95_rounds)]
    if not figures or not all(type(figure) in (int, float) and 0 < figure < float("inf") for figure in figures):
        raise BadInputError(
            f"{path} holds no usable measurement. Give the report.json of a `perf`, or of a full build."
        )
    return baseline
