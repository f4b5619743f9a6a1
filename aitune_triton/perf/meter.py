"""Runs NVIDIA's perf_analyzer on recorded inputs."""

import base64
import csv
import hashlib
import itertools
import json
import secrets
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonclient.utils import InferenceServerException

from ..errors import CheckFailedError
from ..records.stored_calls import EntryCall, raw_bytes
from ..runtime.specs import Interface
from ..runtime.values.streams import responses_in
from ..runtime.values.wire import Arrays, count_rows, take_rows, to_wire
from ..server.entry import Entry
from ..server.lifetime import watched
from ..server.programs import perf_analyzer

USUAL_WINDOW_SECONDS = 0.8
SHORT_WINDOW_SECONDS = 0.25

_MAX_INPUTS = 64
_WINDOWS = 3
_TURNS_IN_A_WINDOW = 3
_SLOW_SECONDS = 0.3
_COUNTED_TURNS, _MIN_COUNTED_REQUESTS = 2, 4
_WARM_UP_SECONDS = 0.5
_TIMELINE_FILE = "timeline.json"
_UNSTABLE, _EMPTY_WINDOW = 2, 3


@dataclass(frozen=True)
class Reading:
    """What one run of perf_analyzer found."""

    throughput: float
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float


class _WindowTooShortError(CheckFailedError):
    """Too few requests ended within a window to measure anything."""


def usual_requests(calls: Sequence[EntryCall], batches: bool) -> list[Arrays]:
    """Returns the samples, row by row if the entry batches."""
    requests = [call.request for call in calls if call.is_sample]
    if batches:
        requests = [take_rows(r, slice(row, row + 1)) for r in requests for row in range(count_rows(r))]
    return ([r for r in requests if all(array.size for array in r.values())] or requests)[:_MAX_INPUTS]


def counted_requests(clients: int) -> int:
    """Returns how many requests one reading of a slow entry sends."""
    return max(_COUNTED_TURNS * clients, _MIN_COUNTED_REQUESTS)


class Meter:
    """Measures one entry on one set of requests. Making one warms the entry up."""

    def __init__(self, entry: Entry, requests: Sequence[Arrays], program: Path | None = None) -> None:
        self.entry = entry
        self.requests = requests
        self._program = program
        self._data = _input_data(requests, entry.interface)
        self.inputs_digest = hashlib.sha256(self._data.encode()).hexdigest()[:16]
        self._latencies: dict[int, float] = {}
        self.latency = self._warm_up()
        """The seconds that one request took alone."""

    def is_slow_with(self, clients: int) -> bool:
        """Tells whether windows that hold enough requests would take many seconds."""
        return self._latency_with(clients) > _SLOW_SECONDS and not self.entry.interface.has_sequences

    def read(self, clients: int, window: float = USUAL_WINDOW_SECONDS, counts: bool = False) -> Reading:
        """Measures over time windows, each long enough for several turns; with `counts`, a fixed number of requests."""
        if counts:
            return self._counted(clients)
        window = max(window, _TURNS_IN_A_WINDOW * self._latency_with(clients))
        try:
            return self._in_windows(clients, window)
        except _WindowTooShortError:
            return self._in_windows(clients, 4 * window)

    def _warm_up(self) -> float:
        """Returns the latency after the first request, which pays for reading the weights and for lazy set-up."""
        entry, times = self.entry, list[float]()
        with entry.connect() as client:
            for request in itertools.cycle(self.requests):
                start = time.monotonic()
                try:
                    entry.send(client, request)
                except InferenceServerException as error:
                    raise CheckFailedError(f"{entry.name} is broken: {error.message()}") from None
                times.append((time.monotonic() - start) / len(responses_in(request, entry.interface.has_sequences)))
                if sum(times[1:]) > _WARM_UP_SECONDS or len(times) > 3 * len(self.requests):
                    break
        return statistics.median(times[1:])

    def _latency_with(self, clients: int) -> float:
        return self._latencies.get(clients, self.latency * (clients + 1) / 2)

    def _in_windows(self, clients: int, window: float) -> Reading:
        # Its own test of stability is off: the caller compares whole runs, which differ more than windows do.
        flags = ["--measurement-mode", "time_windows", "-p", str(int(window * 1e3)), "-s", "999", "-r", str(_WINDOWS)]
        row = self._run(clients, flags, window * _WINDOWS)
        return _reading(row, float(row["Inferences/Second"]))

    def _counted(self, clients: int) -> Reading:
        """Takes the time from the requests' own timestamps, as perf_analyzer rounds its own to whole seconds."""
        count = counted_requests(clients)
        with tempfile.TemporaryDirectory() as folder:
            timeline = Path(folder) / _TIMELINE_FILE
            flags = ["--request-count", str(count), "--profile-export-file", str(timeline)]
            row = self._run(clients, flags, count * self.latency)
            # It holds the inputs too, as they are.
            (experiment,) = json.loads(timeline.read_text(errors="replace"), strict=False)["experiments"]
        requests = experiment["requests"]
        start = min(request["timestamp"] for request in requests)
        end = max(moment for request in requests for moment in request["response_timestamps"])
        return _reading(row, len(requests) / (end - start) * 1e9)

    def _run(self, clients: int, flags: list[str], expected_seconds: float) -> dict[str, str]:
        """Runs perf_analyzer once with this many clients, notes the mean latency, and returns the row of its CSV.

        Raises `CheckFailedError` if it hangs or gives no result; `_WindowTooShortError` if it was unstable or its
        window was empty.
        """
        entry = self.entry
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
            scratch, table = Path(folder) / "run", Path(folder) / "perf.csv"
            scratch.mkdir()
            (scratch / "inputs.json").write_text(self._data)
            arguments = ["-m", entry.name, "-x", str(entry.version), "-i", "grpc", "-u", entry.url, *flags]
            arguments += ["--input-data", "inputs.json", "--concurrency-range", str(clients)]
            arguments += ["--async", "--streaming"] if entry.interface.streams else []
            if entry.interface.has_sequences:
                # One client for each live sequence, under ids that no earlier run left open.
                # perf_analyzer 2.51 can refuse a range that has no end.
                first_id = secrets.randbits(30) + 1
                arguments += ["--sync", "--sequence-id-range", f"{first_id}:{first_id + 2**30}"]
            arguments += ["--verbose-csv", "-f", str(table)]
            with watched(perf_analyzer(self._program, scratch), arguments, scratch, log) as process:
                try:
                    code = process.wait(120 + 10 * expected_seconds)
                except subprocess.TimeoutExpired:
                    raise CheckFailedError(f"{entry.name} is broken: it hangs with {clients} clients.") from None
            rows = list(csv.DictReader(table.read_text().splitlines())) if code == 0 and table.exists() else []
            if rows and float(rows[0]["Avg latency"]) > 0:
                self._latencies[clients] = float(rows[0]["Avg latency"]) / 1e6
                return rows[0]
            log.seek(0)
            last_lines = "\n".join(log.read().decode(errors="replace").strip().splitlines()[-6:])
        if code in (_UNSTABLE, _EMPTY_WINDOW):
            raise _WindowTooShortError(f"{entry.name} is too unstable to measure with {clients} clients:\n{last_lines}")
        raise CheckFailedError(
            f"{entry.name} is broken: perf_analyzer gave no result for {clients} clients (exit {code}):\n{last_lines}"
        )


def _reading(row: dict[str, str], throughput: float) -> Reading:
    return Reading(throughput, *(float(row[f"p{percentile} latency"]) / 1e3 for percentile in (50, 90, 95, 99)))


def _input_data(requests: Sequence[Arrays], interface: Interface) -> str:
    """Writes requests for perf_analyzer, in base64, which alone carries any dtype and any bytes exactly."""
    batches = interface.max_batch_size > 0

    def entry(request: Arrays) -> dict[str, object]:
        return {
            name: {"b64": base64.b64encode(raw_bytes(array)).decode(), "shape": array.shape[batches:]}
            for name, array in to_wire(request, batches).items()
        }

    if interface.has_sequences:
        return json.dumps({"data": [list(map(entry, responses_in(request))) for request in requests]})
    return json.dumps({"data": list(map(entry, requests))})
