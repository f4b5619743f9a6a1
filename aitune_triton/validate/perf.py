"""Measures a served model with NVIDIA's perf_analyzer, on recorded inputs."""

import base64
import csv
import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import tritonclient.grpc as triton

from ..errors import CheckFailedError
from ..results.manifest import Manifest
from ..results.report import Load
from ..row_independence import take_rows
from ..runtime.wire import Arrays, count_rows, to_wire
from ..stored_calls import EntryCall, raw_bytes
from .answers import send
from .programs import perf_analyzer
from .server import watched

_MOST_INPUTS = 64
_LEAST_WINDOW_SECONDS = 1.5
_UNSTABLE = 2


def measure(
    url: str, manifest: Manifest, calls: Sequence[EntryCall], loads: Sequence[int], given: Path | None
) -> tuple[Load, ...]:
    batches = manifest.interface.max_batch_size > 0
    requests = [call.request for call in calls if call.origin.startswith("sample")]
    if batches:
        requests = [
            take_rows(request, slice(row, row + 1)) for request in requests for row in range(count_rows(request))
        ]
    requests = [request for request in requests if all(array.size for array in request.values())][:_MOST_INPUTS]
    with triton.InferenceServerClient(url) as client:
        start = time.monotonic()
        send(client, manifest, requests[0])
        latency = time.monotonic() - start
    data = input_data(requests, batches)
    # A window has to see several rounds of requests.
    return tuple(
        measure_load(url, manifest.name, data, n, max(_LEAST_WINDOW_SECONDS, latency * (2 * n + 4)), given)
        for n in loads
    )


def input_data(requests: Sequence[Arrays], batches: bool) -> str:
    """In base64, which alone carries any dtype and any bytes exactly."""
    entries = [
        {
            name: {"b64": base64.b64encode(raw_bytes(array)).decode(), "shape": array.shape[batches:]}
            for name, array in to_wire(request, batches).items()
        }
        for request in requests
    ]
    return json.dumps({"data": entries})


def measure_load(url: str, model: str, data: str, clients: int, window: float, given: Path | None = None) -> Load:
    for tolerance, most_windows in ((15, 6), (999, 3)):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
            scratch, table = Path(folder) / "run", Path(folder) / "perf.csv"
            scratch.mkdir()
            (scratch / "inputs.json").write_text(data)
            arguments = ["-m", model, "-i", "grpc", "-u", url, "--input-data", "inputs.json", "-f", str(table)]
            arguments += ["--concurrency-range", str(clients), "--measurement-mode", "time_windows"]
            arguments += ["-p", str(int(window * 1e3)), "-s", str(tolerance), "-r", str(most_windows)]
            with watched(perf_analyzer(given, scratch), arguments, scratch, log) as process:
                try:
                    code = process.wait(120 + 4 * window * most_windows)
                except subprocess.TimeoutExpired:
                    raise CheckFailedError(f"perf_analyzer did not finish with {clients} clients.") from None
            if code == 0 and table.exists() and (rows := list(csv.DictReader(table.read_text().splitlines()))):
                p50, p90, p95, p99 = (float(rows[0][f"p{percentile} latency"]) / 1e3 for percentile in (50, 90, 95, 99))
                return Load(clients, float(rows[0]["Inferences/Second"]), p50, p90, p95, p99, tolerance < 999)
            log.seek(0)
            last_lines = "\n".join(log.read().decode(errors="replace").strip().splitlines()[-6:])
            if code != _UNSTABLE:
                break
    raise CheckFailedError(f"perf_analyzer failed with {clients} clients (exit code {code}):\n{last_lines}")
