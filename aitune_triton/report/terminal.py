"""The short summary that ends a build."""

import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table

from ..results.inspection import display_path
from ..results.report import Report, Validation

_MOST_LINES = 8


def print_summary(report: Report, report_dir: Path) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(f"\n{report.name}: {report.layout} ({report.layout_reason})", style="bold")
    lines = [f"{m.name}: {display_path(m.module)} in {m.candidate}" for m in report.models if m.module is not None]
    _print_some(console, lines)
    _print_some(
        console, [f"{display_path(path)} is not tuned whole: {why}" for path, why in report.left_in_pytorch.items()]
    )
    if reason := report.models[0].why_not_merged:
        console.print(f"  Requests are not merged: {reason}.")
    _print_some(console, list(report.notes))
    if report.validation:
        console.print(describe_validation(report.validation))
    if report.performance:
        table = Table("Clients", "Inferences/s", "p50 ms", "p95 ms", "p99 ms", "", box=None)
        for load in report.performance:
            figures = (f"{figure:.1f}" for figure in (load.throughput, load.p50_ms, load.p95_ms, load.p99_ms))
            table.add_row(str(load.concurrency), *figures, "" if load.stable else "unstable")
        console.print(table)
    console.print(f"Report: {report_dir / 'report.md'}")
    console.print(f"Serve it: aitune-triton serve {shlex.quote(report.repository)}", style="bold")


def describe_validation(validation: Validation) -> str:
    refused = f" {len(validation.refused)} probes beyond the samples were refused." if validation.refused else ""
    error = f"largest error {validation.largest_error:.2g}"
    return f"{validation.requests} served requests agree with PyTorch ({error}).{refused}"


def _print_some(console: Console, lines: list[str]) -> None:
    for line in lines[:_MOST_LINES]:
        console.print(f"  {line}")
    if len(lines) > _MOST_LINES:
        console.print(f"  ... and {len(lines) - _MOST_LINES} more in the report")
