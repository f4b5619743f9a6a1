"""Writes `report.json`, `report.md`, `report.html` and the files that CI reads."""

import json
import os
from pathlib import Path

from ..errors import BadInputError
from ..records.inspection import display_path
from ..records.report import Report, describe_ratio
from ..runtime.values.storage import FormatError, read_json, to_json
from ..templating import render
from . import findings
from .pictures import latency_chart, served_graph, trade_offs

_SUFFIXES = (".json", ".md", ".html")
REPORT_FILES = tuple(f"report{suffix}" for suffix in _SUFFIXES)
_SIGN = "<!-- Written by aitune-triton. -->"


def report_file(folder: Path, name: str, repository: Path) -> Path:
    """Returns the JSON file for an entry's report.

    `report.json` belongs to the first entry, for as long as that exists.
    """
    own, first = folder / f"report-{name}.json", _read_if_ours(folder / "report.json")
    if first is None or first.name == name:
        return own if first is None and own.exists() else folder / "report.json"
    is_in_use = any((home / first.name).is_dir() for home in (repository, Path(first.repository)))
    return own if is_in_use or own.exists() else folder / "report.json"


def file_for_a_failure(file: Path) -> Path:
    """Returns where a failed build's report goes.

    A build that fails publishes nothing, so the report of what is still served has to stay.
    """
    earlier = _read_if_ours(file)
    return file if earlier is None or earlier.failure else _failure_beside(file)


def remove_failure_beside(file: Path) -> None:
    for path in _with_each_suffix(_failure_beside(file)):
        path.unlink(missing_ok=True)


def require_own_reports(file: Path) -> None:
    """Raises if writing a report would replace a file of the user's.

    The default folder is the user's own, where a file of these names may be theirs.
    """
    for path in (*_with_each_suffix(file), *_with_each_suffix(_failure_beside(file))):
        if path.exists() and not (path.is_file() and _is_ours(path)):
            raise BadInputError(f"{path} is not a report of aitune-triton, and would be lost. Choose a --report-dir.")


def _failure_beside(file: Path) -> Path:
    return file.with_suffix(".failed.json")


def _with_each_suffix(file: Path) -> list[Path]:
    return [file.with_suffix(suffix) for suffix in _SUFFIXES]


def _read_if_ours(file: Path) -> Report | None:
    try:
        return read_json(file, Report) if file.is_file() else None
    except FormatError:
        return None


def _is_ours(path: Path) -> bool:
    if path.suffix != ".json":
        return _SIGN.encode() in path.read_bytes()
    try:
        return {"format_version", "triton_release"} <= set(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return False


def write_reports(report: Report, file: Path, junit: Path | None = None) -> None:
    """Writes the JSON report to `file`, and the Markdown and HTML ones beside it."""
    words = {"findings": findings, "ratio": describe_ratio, "module_name": display_path}
    markdown = render("report.md.j2", report=report, **words)
    pictures = {
        "chart": latency_chart(report.performance),
        "graph": served_graph(report.models),
        "trade_offs": list(trade_offs(report.attempts, report.validation.accuracy if report.validation else None)),
    }
    _replace(file, to_json(report))
    _replace(file.with_suffix(".md"), f"{_SIGN}\n{markdown}")
    _replace(file.with_suffix(".html"), render("report.html.j2", report=report, **words, **pictures))
    if junit:
        _replace(junit, render("junit.xml.j2", report=report))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(summary).open("a", encoding="utf-8", errors="replace") as sink:
            sink.write(f"{markdown}\n")


def _replace(path: Path, text: str) -> None:
    """Replaces a file by one rename, as a full disk must not leave half a baseline."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
