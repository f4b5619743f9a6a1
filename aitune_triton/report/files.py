"""Writes `report.json` and `report.md`."""

import json
from pathlib import Path

from ..errors import BadInputError
from ..results.report import Report
from ..runtime.storage import write_json
from ..templating import render

_SIGN = "<!-- Written by aitune-triton. -->\n"


def require_own_reports(folder: Path) -> None:
    """The default folder is the user's own, where a file of these names may be theirs."""
    for name, is_ours in (
        ("report.json", _is_our_json),
        ("report.md", lambda content: _SIGN.strip().encode() in content),
    ):
        path = folder / name
        if path.exists() and not (path.is_file() and is_ours(path.read_bytes())):
            raise BadInputError(f"{path} is not a report of aitune-triton, and would be lost. Choose a --report-dir.")


def _is_our_json(content: bytes) -> bool:
    try:
        return {"format_version", "triton_release"} <= set(json.loads(content))
    except (ValueError, TypeError):
        return False


def write_reports(report: Report, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "report.json", report)
    (folder / "report.md").write_text(_SIGN + render("report.md.j2", report=report), encoding="utf-8")
