"""The short summaries that end a command."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from ..records.inspection import display_path
from ..records.report import Load, Report, Usage
from . import findings

_MAX_LINES = 8


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_build(report: Report, report_file: Path) -> None:
    console = _console()
    console.print(f"\n{report.name}: {findings.speed(report)}", style="bold")
    if report.usage:
        print_usage(report.usage, report.own_limits)
    console.print(findings.layout(report), style="bold")
    tuned = [f"{m.name}: {display_path(m.module)} in {m.candidate}" for m in report.models if m.module is not None]
    for lines in (tuned, findings.graph_sizes(report), list(findings.left_in_pytorch(report)), findings.notes(report)):
        _print_some(console, lines)
    if report.validation:
        console.print(findings.validation(report.validation))
    _print_loads(console, report.performance)
    _print_warnings(console, report)
    console.print(f"Report: {report_file.with_suffix('.html')}")
    console.print(f"Serve it: aitune-triton serve {shlex.quote(report.repository)}", style="bold")


def print_usage(usage: Usage, own_limits: Sequence[str] = ()) -> None:
    console = _console()
    for side, tensors in (("Input", usage.inputs), ("Output", usage.outputs)):
        lines = [f"{side} {t.name}: {t.datatype} {list(t.shape)}{', ' * bool(t.remark)}{t.remark}" for t in tensors]
        _print_some(console, lines)
    _print_some(console, [f"Limits: {'; '.join(usage.limits)}.", *own_limits])
    if usage.curl and usage.python:
        # Not through rich, and not indented: they have to work when pasted.
        print(f"Call it:\n\n{usage.curl}\n\n{usage.python}", flush=True)


def print_measurement(report: Report, report_file: Path) -> None:
    console = _console()
    _print_loads(console, report.performance, report.earlier_performance)
    _print_warnings(console, report)
    for check in report.checks:
        if check.passed:
            console.print(f"Passed: {check.name}: {check.detail}")
        elif check.inconclusive:
            console.print(f"Inconclusive: {check.name}: {check.detail}", style="yellow")
    if doubt := findings.doubt(report):
        console.print(doubt, style="bold yellow")
    console.print(f"Report: {report_file.with_suffix('.html')}")


@contextlib.contextmanager
def progress_bar(steps: int) -> Iterator[Callable[[], None]]:
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("Measuring", total=steps)
        yield lambda: progress.advance(task)
        progress.update(task, completed=steps)


def _print_warnings(console: Console, report: Report) -> None:
    for warning in report.warnings:
        console.print(f"Warning: {warning}", style="yellow")


def _print_loads(console: Console, loads: Sequence[Load], earlier: Sequence[Load] = ()) -> None:
    table = Table("Clients", "Inferences/s", "p50 ms", "p95 ms", "p99 ms", "", box=None)
    for load in loads:
        before = [(old, "before") for old in earlier if old.concurrency == load.concurrency]
        for row, remark in [(load, "" if load.stable else "unstable"), *before]:
            figures = (f"{figure:.1f}" for figure in (row.p50_ms, row.p95_ms, row.p99_ms))
            table.add_row(str(row.concurrency), findings.throughput(row), *figures, remark)
    if loads:
        console.print(table)
    _print_some(console, list(findings.stream_paces(loads)))


def _print_some(console: Console, lines: Sequence[str]) -> None:
    for line in lines[:_MAX_LINES]:
        console.print(f"  {line}")
    if len(lines) > _MAX_LINES:
        console.print(f"  ... and {len(lines) - _MAX_LINES} more in the report")
