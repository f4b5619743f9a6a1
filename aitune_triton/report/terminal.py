"""The short summaries that end a command."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from ..records.inspection import display_path
from ..records.report import Load, Report, Validation

_MOST_LINES = 8


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_build(report: Report, report_dir: Path) -> None:
    console = _console()
    console.print(f"\n{report.name}: {report.settings.describe()}", style="bold")
    console.print(f"  Layout: {report.layout_reason}.")
    tuned = [f"{m.name}: {display_path(m.module)} in {m.candidate}" for m in report.models if m.module is not None]
    _print_some(console, tuned)
    sizes = [f"A graph of {display_path(p)} takes {s}." for p, all_ in report.graph_sizes.items() for s in all_]
    _print_some(console, [*report.own_limits, *dict.fromkeys(sizes)])
    _print_some(console, [f"{display_path(p)} is not tuned whole: {why}" for p, why in report.left_in_pytorch.items()])
    if reason := report.models[0].why_not_merged:
        console.print(f"  Requests are not merged: {reason}.")
    _print_some(console, report.notes)
    if report.validation:
        console.print(describe_validation(report.validation))
    _print_loads(console, report.performance)
    if gains := [f"{gain:.2f} times at concurrency {clients}" for clients, gain in report.gain_over_eager.items()]:
        console.print(f"Throughput over eager PyTorch: {', '.join(gains)}.")
    console.print(f"Report: {report_dir / 'report.html'}")
    console.print(f"Serve it: aitune-triton serve {shlex.quote(report.repository)}", style="bold")


def print_measurement(report: Report, report_dir: Path) -> None:
    console = _console()
    _print_loads(console, report.performance)
    for warning in report.warnings:
        console.print(f"Warning: {warning}", style="yellow")
    for check in (check for check in report.checks if check.passed):
        console.print(f"Passed: {check.name}: {check.detail}")
    console.print(f"Report: {report_dir / 'report.html'}")


def describe_validation(validation: Validation) -> str:
    refused = f" {len(validation.refused)} probes beyond the samples were refused." if validation.refused else ""
    error = f"largest error {validation.largest_error:.2g}"
    return f"{validation.requests} served requests agree with PyTorch ({error}).{refused}"


@contextlib.contextmanager
def progress_bar(steps: int) -> Iterator[Callable[[], None]]:
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("Measuring", total=steps)
        yield lambda: progress.advance(task)
        progress.update(task, completed=steps)


def _print_loads(console: Console, loads: Sequence[Load]) -> None:
    table = Table("Clients", "Inferences/s", "p50 ms", "p95 ms", "p99 ms", "", box=None)
    for load in loads:
        figures = (f"{figure:.1f}" for figure in (load.throughput, load.p50_ms, load.p95_ms, load.p99_ms))
        table.add_row(str(load.concurrency), *figures, "" if load.stable else "unstable")
    if loads:
        console.print(table)


def _print_some(console: Console, lines: Sequence[str]) -> None:
    for line in lines[:_MOST_LINES]:
        console.print(f"  {line}")
    if len(lines) > _MOST_LINES:
        console.print(f"  ... and {len(lines) - _MOST_LINES} more in the report")
