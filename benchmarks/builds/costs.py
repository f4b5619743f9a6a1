"""Runs a build, a bare export or a server, and tells what it took."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import click
import psutil
from huggingface_hub.constants import HF_HUB_CACHE

from aitune_triton.records.manifest import CALLS_FILE, read_manifests, read_stored
from aitune_triton.records.report import Report
from aitune_triton.records.stored_calls import read_calls
from aitune_triton.report import findings
from aitune_triton.server.lifetime import running_server
from benchmarks.memory import total_megabytes
from benchmarks.workloads import COMMAND, with_an_empty_cache

HERE = Path(__file__).parent
_IDLE_SECONDS = 2
_BARE_EXPORT = """
import torch, model
loaded = model.load_model()
tokens = dict(loaded["tokenizer"](["one", "two words"], padding=True, return_tensors="pt"))
axes = {name: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for name in tokens}
torch.onnx.export(loaded["encoder"], kwargs=tokens, f="bare.onnx", dynamic_shapes=axes, verbose=False)
"""
_EAGER_CONFIG = """
backend: "python"
input { name: "in", data_type: TYPE_FP32, dims: 1 }
output { name: "out", data_type: TYPE_FP32, dims: 1 }
instance_group { kind: KIND_CPU }
"""


@dataclass(frozen=True)
class Cost:
    """What one build took, and what it made."""

    seconds: float
    peak_gb: float
    traces: int
    repository_bytes: int
    report: Report

    def describe(self) -> str:
        report = self.report
        weights = 4 * max(module["num_parameters"] for module in report.modules)
        stages = ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in report.seconds.items())
        chosen = ", ".join(sorted({model.candidate for model in report.models if model.candidate})) or "PyTorch"
        return (
            f"{self.seconds:.0f} s ({stages}), {self.traces} traces, at most {self.peak_gb:.1f} GB. "
            f"The repository is {self.repository_bytes / weights:.2f} times its largest module in fp32, "
            f"which runs in {chosen}. {findings.speed(report)}"
        )


class Builder:
    """Builds in one folder, with a cache that starts empty."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "source"
        self.repository = folder / "repo"
        self.folder.mkdir(parents=True)
        self._environment = with_an_empty_cache(folder / "cache")

    def build(self, source: str, *flags: str, cap_gb: float = float("inf")) -> Cost:
        """Stops the build if it and its server hold more than `cap_gb`."""
        (self.folder / "model.py").write_text(source)
        command, log = [*COMMAND, "build", "model.py", "--out", self.repository, *flags], self.folder.with_name("log")
        start, peak = time.monotonic(), 0.0
        with (
            log.open("w") as sink,
            subprocess.Popen(command, cwd=self.folder, env=self._environment, stdout=sink, stderr=sink) as build,
        ):
            while build.poll() is None and peak <= cap_gb:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, total_megabytes(os.getpid()) / 1e3)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    build.wait(1)
            build.terminate()
        seconds, said = time.monotonic() - start, log.read_text()
        print(said, file=sys.stderr)
        if build.returncode:
            raise click.ClickException(f"It did not build, and held {peak:.1f} GB.")
        size = sum(file.stat().st_size for file in self.repository.rglob("*"))
        report = read_stored(self.repository.with_name("report.json"), Report)
        return Cost(seconds, peak, said.count("] Exporting "), size, report)


def bare_export_seconds(folder: Path) -> float:
    """Times a new process that loads the encoder of the folder's `model.py`, and exports it."""
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", _BARE_EXPORT], cwd=folder, check=True, capture_output=True)
    return time.monotonic() - start


def served_megabytes(repository: Path) -> float:
    """Returns what a server holds once it has answered the samples."""
    (manifest,) = read_manifests(repository)
    with running_server(repository) as server, server.entry(manifest).connect() as client:
        for call in read_calls(repository / manifest.folder / CALLS_FILE):
            if call.is_sample:
                server.entry(manifest).send(client, call.request)
        time.sleep(_IDLE_SECONDS)
        return total_megabytes(server.process_id)


def eager_megabytes(folder: Path) -> float:
    """Returns the same for the folder's `model.py` in a plain model of the Python backend."""
    version = folder.with_name("eager") / "eager" / "1"
    version.mkdir(parents=True)
    shutil.copyfile(HERE / "eager_model.py", version / "model.py")
    shutil.copyfile(folder / "model.py", version / "source.py")
    version.with_name("config.pbtxt").write_text(_EAGER_CONFIG)
    with running_server(version.parents[1], environment={"HF_HUB_CACHE": HF_HUB_CACHE}) as server:
        time.sleep(_IDLE_SECONDS)
        return total_megabytes(server.process_id)
