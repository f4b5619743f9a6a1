"""Writes `report.json`, `report.md`, `report.html` and the files that CI reads."""

import json
import os
from pathlib import Path

from ..errors import BadInputError
from ..records.report import Report
from ..runtime.values.storage import to_json
from ..templating import render
from .pictures import latency_chart, served_graph

REPORT_FILES = ("report.json", "report.md", "report.html")
_SIGN = "<!-- Written by aitune-triton. -->"


def require_own_reports(folder: Path) -> None:
    """The default folder is the user's own, where a file of these names may be theirs."""
    for path in (folder / name for name in REPORT_FILES):
        if path.exists() and not (path.is_file() and _is_ours(path)):
            raise BadInputError(f"{path} is not a report of aitune-triton, and would be lost. Choose a --report-dir.")


def _is_ours(path: Path) -> bool:
    if path.suffix != ".json":
        return _SIGN.encode() in path.read_bytes()
    try:
        return {"format_version", "triton_release"} <= set(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return False


def write_reports(report: Report, folder: Path, junit: Path | None = None) -> None:
    markdown = render("report.md.j2", report=report)
    chart, graph = latency_chart(report.performance), served_graph(report.models)
    _replace(folder / "report.json", to_json(report))
    _replace(folder / "report.md", f"{_SIGN}\n{markdown}")
    _replace(folder / "report.html", render("report.html.j2", report=report, chart=chart, graph=graph))
    if junit:
        _replace(junit, render("junit.xml.j2", report=report))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(summary).open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{markdown}\n")


def _replace(path: Path, text: str) -> None:
    """A full disk must not leave half a baseline."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
