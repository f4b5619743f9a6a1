"""Validates a staged repository and measures it, on one server."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends.base import Backend
from ..checks.comparison import Judge
from ..errors import CheckFailedError
from ..host.machine import is_busy
from ..perf.gain import BUSY, Measured, loads_to_compare, measure_with_gain
from ..perf.loading import EXPLICIT_LOADING, loading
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
        options = self.options
        flags = [EXPLICIT_LOADING, "--load-model=*"] if options.perf else []
        with contextlib.ExitStack() as stack:
            with self.stopwatch.stage("start", "Starting Triton"):
                server = stack.enter_context(running_server(staged, options.programs.tritonserver, flags, table=table))
            self.report = replace(self.report, server=server.description)
            if options.perf:
                self._validate_and_measure(staged, server, manifest)
            else:
                self._validate(server.entry(manifest))
        self._hold_to_the_latency_budget()

    def _validate(self, entry: Entry) -> None:
        with self.stopwatch.stage("validate", "Checking its answers against PyTorch's"):
            validation = check_answers(entry, self.tuned.survey.calls, self.judge)
            if self.tuned.evaluation:
                validation = with_accuracy(validation, entry, self.tuned.evaluation)
        unreached = [f"No checked request reached {name}." for name, n in validation.executions.items() if not n]
        self.report = replace(self.report, validation=validation, notes=(*self.report.notes, *unreached))
        require_right(validation)
        logger.info("  %s", findings.validation(validation))

    def _validate_and_measure(self, staged: Path, server: Server, manifest: Manifest) -> None:
        entry, cache = server.entry(manifest), self.tuned.cache
        evidence = (manifest.settings, manifest.name, server.description, self.options.search_time)
        if measured := cache.measurement(evidence):
            self._validate(entry)
        else:
            measured = self._measure_beside_pytorch(staged, entry)
            if measured.why_no_gain != BUSY:
                cache.keep_measurement(evidence, measured)
        self.report = replace(
            self.report,
            performance=measured.loads,
            inputs_digest=measured.inputs_digest,
            gain_over_eager={clients: gain.median for clients, gain in measured.gains.items()},
            gain_ranges={clients: gain.range for clients, gain in measured.gains.items()},
            why_no_gain=measured.why_no_gain,
        )
        for clients, gain in measured.gains.items():
            if gain.range[1] < 1 and manifest.settings.uses_graphs and not self.options.searches:
                self._warn(
                    f"With {findings.clients(clients)}, it is slower than eager PyTorch. "
                    "--search-time 120 tries other ways to serve it."
                )

    def _measure_beside_pytorch(self, staged: Path, entry: Entry) -> Measured:
        options = self.options
        requests = usual_requests(self.tuned.survey.calls, entry.interface.max_batch_size > 0)
        meter_for = functools.partial(Meter, requests=requests, program=options.programs.perf_analyzer)
        compared, why_no_gain = loads_to_compare(options, self.tuned.seconds_in_pytorch)
        if compared and is_busy():
            compared, why_no_gain = (), BUSY
        baseline = None
        with self._baseline_beside(staged, entry) as load_baseline, ThreadPoolExecutor(1) as pool:
            loaded = pool.submit(load_baseline) if compared else None  # Its imports leave cores free for the checks.
            self._validate(entry)
            with self.stopwatch.stage("measure", "Measuring with perf_analyzer"):
                try:
                    baseline = meter_for(loaded.result()) if loaded else None
                except CheckFailedError as error:  # As where two copies of the model do not fit on the GPU.
                    why_no_gain = f"eager PyTorch did not run beside it ({error})"
                return measure_with_gain(meter_for(entry), baseline, options, compared, why_no_gain)

    @contextlib.contextmanager
    def _baseline_beside(self, staged: Path, entry: Entry) -> Iterator[Callable[[], Entry]]:
        """Yields a function that adds PyTorch itself to the server. It is not left in the repository."""
        name = f"{entry.name}__in-pytorch"  # No part has a hyphen in its name.

        def load() -> Entry:
            self.write_baseline(staged, name)
            baseline = replace(entry, name=name, version=1, models=(name,))
            with loading(baseline):
                return baseline

        try:
            yield load
        finally:
            if (staged / name).exists():
                shutil.rmtree(staged / name)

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
