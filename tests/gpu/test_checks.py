import subprocess
import sys
import time
from dataclasses import replace

from tests.gpu import __main__ as command
from tests.support.commands import ROOT

# Makes the packages of a server look as if they were not installed.
WITHOUT_A_CLIENT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["tritonclient", "grpc", "starlette", "uvicorn", "orjson", "av"]))
import tests.gpu.encoders, tests.support.in_process
runpy.run_module("tests.gpu", run_name="__main__")
"""


def test_the_command_needs_no_triton_and_skips_by_name(tmp_path):
    flags = ["--device=cpu", "--only=tensorrt tunes a bert", "--only=pytorch served", f"--out={tmp_path / 'check.txt'}"]
    assert subprocess.run([sys.executable, "-c", WITHOUT_A_CLIENT, *flags], cwd=ROOT).returncode == 3
    report = " ".join((tmp_path / "check.txt").read_text().split())
    assert "skipped tensorrt tunes a bert TensorRT: it needs an NVIDIA GPU" in report
    assert "skipped pytorch served tritonclient is not installed" in report


def test_a_check_that_passes_its_limit_fails_and_the_report_keeps_the_rest(tmp_path, monkeypatch):
    name = "inspection and recording"
    monkeypatch.setitem(command.CHECKS, name, replace(command.CHECKS[name], seconds=0.05))
    monkeypatch.setattr(command, "MIN_SECONDS", 0)
    report = command.Report(tmp_path / "check.txt", "# Checks", [name, "a later one"])
    report.add(name, command.Processes("cpu", time.monotonic() + 60).run(name))
    text = (tmp_path / "check.txt").read_text()
    assert f"FAILED  {name}" in text
    assert "stopped after" in text
    assert "pending a later one" in text
