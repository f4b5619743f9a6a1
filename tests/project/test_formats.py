"""`formats/N` was written by the release that introduced format N. It is never regenerated."""

import shutil

import pytest

from aitune_triton.runtime.values.storage import FORMAT_VERSION
from tests.support.commands import ROOT, read_report, run


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_repository_and_a_report_of_each_format_open(version, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "formats" / str(version), tmp_path / "old")
    run("verify", folder / "repo").ok()
    run("package", folder / "repo", "--out", tmp_path / "deploy").ok()
    flags = ["--baseline", folder / "report.json", "--max-regression=1000000%", "--max-time=1"]
    run("perf", folder / "repo", "--report-dir", tmp_path, *flags).ok()
    assert "throughput at concurrency 1" in [check["name"] for check in read_report(tmp_path)["checks"]]
