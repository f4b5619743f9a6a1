"""Builds each architecture, and writes the table of `docs/architectures.md`.

A build checks its answers on a live server, so each row that is not refused was answered as PyTorch answers it.
"""

import collections
import json
import multiprocessing
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from benchmarks.sweep.architectures import ARCHITECTURES
from benchmarks.workloads import WORK
from tests.support.commands import PRELOADED, read_report, run

RESULTS = WORK / "sweep"
FLAGS = ("--backend=onnxruntime", "--device=cpu", "--no-perf", "--no-cache")


@dataclass(frozen=True)
class Result:
    """What became of one architecture."""

    task: str
    architecture: str
    outcome: str
    cause: str
    seconds: float
    why_not_batched: str = ""


def build(task: str, architecture: str) -> Result:
    tasks, start = Path(__file__).with_name("tasks"), time.monotonic()
    not_batched = []
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(tasks / f"{task}.py", Path(name, "model.py"))
        shutil.copy(tasks / "tiny.py", name)
        done = run("build", "model.py", "--out=repo", *FLAGS, cwd=name, ARCHITECTURE=architecture)
        if done.code:
            outcome, cause = "refused", " ".join(done.err.partition("Error: ")[2].split())
        else:
            report = read_report(Path(name))
            gaps = [note.partition(": ")[2] for note in report["notes"] if "stay in PyTorch" in note]
            left = list(report["left_in_pytorch"].values())
            outcome, cause = "in part" if left else "whole", next(iter([*left, *gaps]), "")
            not_batched = re.findall(r"are batched with other requests': (.*)", done.out)
    result = Result(task, architecture, outcome, cause, time.monotonic() - start, next(iter(not_batched), ""))
    (RESULTS / f"{task}-{architecture}.json").write_text(json.dumps(asdict(result)))
    click.echo(f"{task} {architecture} ({result.seconds:.0f} s): {outcome} {cause[:300]}", err=True)
    if not_batched:
        click.echo(f"  not all calls are batched: {result.why_not_batched}", err=True)
    return result


def print_table(results: Sequence[Result]) -> None:
    counts = collections.Counter(result.outcome for result in results)
    print(f"{len(results)} architectures: {', '.join(f'{n} {outcome}' for outcome, n in counts.most_common())}.\n")
    rows = collections.defaultdict(list)
    for result in results:
        # A made-up call that only PyTorch takes, such as a mask of another length, says nothing of an architecture.
        cause = "" if result.cause.startswith("for ") else result.cause
        cause = re.sub(r" \(\w+\.py, line.*", "", cause)[:160].replace("|", "/")
        rows[result.task, result.outcome, cause].append(result.architecture)
    print("| Task | Result | Architectures | Cause |\n| --- | --- | --- | --- |")
    for (task, outcome, cause), names in sorted(rows.items()):
        print(f"| {task} | {outcome} | {', '.join(names)} | {cause} |")


@click.command()
@click.argument("names", nargs=-1)
@click.option("--workers", default=2)
@click.option("--reuse", is_flag=True, help="Keep the results of the last run, and build only what it lacks.")
def main(names: Sequence[str], workers: int, reuse: bool) -> None:
    """NAMES are tasks or architectures; the default is all."""
    multiprocessing.set_forkserver_preload(["transformers.modeling_utils", "transformers.generation", *PRELOADED])
    RESULTS.mkdir(parents=True, exist_ok=True)

    def result_of(task: str, architecture: str) -> Result:
        kept = RESULTS / f"{task}-{architecture}.json"
        return Result(**json.loads(kept.read_text())) if reuse and kept.exists() else build(task, architecture)

    pairs = [(task, name) for task, listed in ARCHITECTURES.items() for name in listed.split()]
    chosen = [pair for pair in pairs if not names or set(pair) & set(names)]
    with ThreadPoolExecutor(workers) as pool:
        print_table(list(pool.map(result_of, *zip(*chosen, strict=True))))


if __name__ == "__main__":
    main()
