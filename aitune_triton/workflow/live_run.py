"""Validates a staged repository and measures it, on one server."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends.base import Backend
from ..checks.comparison import Judge
from ..errors import CheckFailedError
from ..host.machine import is_busy
from ..perf.gain import BUSY, Measured, loads_to_compare, measure_with_gain
from ..perf.meter import Meter, usual_requests
from ..records.manifest import Manifest
from ..records.options import BuildOptions
from ..records.report import Report
from ..report import findings
from ..server.entry import Entry
from ..server.lifetime import Server, running_server
from ..validate.accuracy import with_accuracy
from ..validate.answers import check_answers, require_right
from .stopwatch import Stopwatch
from .tuning_driver import Tuned

logger = logging.getLogger(__name__)


@dataclass
class LiveRun:
    """Adds what a live server shows to `report`, which is complete so far if a check fails."""

    report: Report
    options: BuildOptions
    tuned: Tuned
    judge: Judge
    stopwatch: Stopwatch
    write_baseline: Callable[[Path, str], object]
    """Writes PyTorch itself into a repository, as a model of that name."""

    def run(self, staged: Path, manifest: Manifest, table: Sequence[Backend]) -> None:
        """Starts Triton on `staged`, checks its answers, and measures it unless that is cached or turned off.

        Raises `CheckFailedError` if an answer is wrong, or if no load meets the latency budget.
        """
        options, cache = self.options, self.tuned.cache
        evidence = (manifest.settings, manifest.name, str(options.programs), options.search_time)
        measured = cache.measurement(evidence) if options.perf else None
        compared, why_no_gain = self._loads_to_compare() if options.perf and not measured else ((), None)
        with contextlib.ExitStack() as stack:
            with self.stopwatch.stage("start", "Starting Triton"):
                server = self._started_with_baseline(stack, staged, table) if compared else None
                if compared and server is None:  # As where two copies of the model do not fit on the GPU.
                    compared, why_no_gain = (), "Triton did not start with eager PyTorch beside it"
                server = server or stack.enter_context(self._server(staged, table))
            self.report = replace(self.report, server=server.description)
            self._validate(server.entry(manifest))
            if options.perf and not measured:
                with self.stopwatch.stage("measure", "Measuring with perf_analyzer"):
                    measured = self._measure(server.entry(manifest), compared, why_no_gain)
                if measured.why_no_gain != BUSY:
                    cache.keep_measurement(evidence, measured)
        if measured:
            self._add_to_the_report(measured)
        self._hold_to_the_latency_budget()

    def _loads_to_compare(self) -> tuple[tuple[int, ...], str | None]:
        compared, why_no_gain = loads_to_compare(self.options, self.tuned.seconds_in_pytorch)
        return ((), BUSY) if compared and is_busy() else (compared, why_no_gain)

    def _server(self, staged: Path, table: Sequence[Backend]) -> contextlib.AbstractContextManager[Server]:
        return running_server(staged, self.options.programs.tritonserver, table=table)

    @property
    def _baseline_name(self) -> str:
        return f"{self.options.name}__in-pytorch"  # No part has a hyphen in its name.

    def _started_with_baseline(
        self, stack: contextlib.ExitStack, staged: Path, table: Sequence[Backend]
    ) -> Server | None:
        """Starts a server that has PyTorch itself too, or returns None. That model is not left in the repository."""
        with contextlib.ExitStack() as attempt:
            self.write_baseline(staged, self._baseline_name)
            attempt.callback(shutil.rmtree, staged / self._baseline_name)
            try:
                server = attempt.enter_context(self._server(staged, table))
            except CheckFailedError as error:
                logger.info("  %s", error)
                return None
            stack.enter_context(attempt.pop_all())
        return server

    def _validate(self, entry: Entry) -> None:
        with self.stopwatch.stage("validate", "Checking its answers against PyTorch's"):
            validation = check_answers(entry, self.tuned.survey.calls, self.judge)
            if self.tuned.evaluation:
                validation = with_accuracy(validation, entry, self.tuned.evaluation)
        unreached = [f"No checked request reached {name}." for name, n in validation.executions.items() if not n]
        self.report = replace(self.report, validation=validation, notes=(*self.report.notes, *unreached))
        require_right(validation)
        logger.info("  %s", findings.validation(validation))

    def _measure(self, entry: Entry, compared: Sequence[int], why_no_gain: str | None) -> Measured:
        requests = usual_requests(self.tuned.survey.calls, entry.interface.max_batch_size > 0)
        meter_for = functools.partial(Meter, requests=requests, program=self.options.programs.perf_analyzer)
        name = self._baseline_name
        baseline = meter_for(replace(entry, name=name, version=1, models=(name,))) if compared else None
        return measure_with_gain(meter_for(entry), baseline, self.options, compared, why_no_gain)

    def _add_to_the_report(self, measured: Measured) -> None:
        self.report = replace(
            self.report,
            performance=measured.loads,
            inputs_digest=measured.inputs_digest,
            gain_over_eager={clients: gain.median for clients, gain in measured.gains.items()},
            gain_ranges={clients: gain.range for clients, gain in measured.gains.items()},
            why_no_gain=measured.why_no_gain,
        )
        for clients, gain in measured.gains.items():
            if gain.range[1] < 1 and self.report.settings.uses_graphs and not self.options.searches:
                self._warn(
                    f"With {findings.clients(clients)}, it is slower than eager PyTorch. "
                    "--search-time 120 tries other ways to serve it."
                )

    def _hold_to_the_latency_budget(self) -> None:
        if not (budget := self.options.tuning.latency_budget):
            return
        best = min(self.report.performance, key=lambda load: load.p95_ms)
        if best.p95_ms > budget:
            raise CheckFailedError(
                f"Nothing meets the latency budget of {budget:g} ms. "
                f"The best p95 reached is {best.p95_ms:.2f} ms, at concurrency {best.concurrency}."
                + ("" if self.options.searches else " --search-time 120 tries other ways to serve it.")
            )
        for load in self.report.performance:
            if load.p95_ms > budget:
                self._warn(
                    f"With {findings.clients(load.concurrency)}, p95 is over the budget: {load.p95_ms:.2f} ms. "
                    "Give each server fewer clients."
                )

    def _warn(self, warning: str) -> None:
        self.report = replace(self.report, warnings=(*self.report.warnings, warning))
