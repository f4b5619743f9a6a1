"""What earlier releases wrote still opens."""

import pickle

import pytest
import torch

import aitune_triton
from aitune_triton.runtime.values.storage import FORMAT_VERSION
from tests.support.commands import read_report, run
from tests.support.formats import FORMATS, stored_repository


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_repository_and_a_report_of_each_format_open(version, tmp_path):
    repository = stored_repository(version, tmp_path / "old")
    run("verify", repository).ok()
    run("package", repository, "--out", tmp_path / "deploy").ok()
    flags = ["--baseline", FORMATS / str(version) / "report.json", "--max-regression=1000000%", "--max-time=1"]
    run("perf", repository, "--report-dir", tmp_path, *flags).ok()
    assert "throughput at concurrency 1" in [check["name"] for check in read_report(tmp_path)["checks"]]


def test_objects_that_the_first_release_saved_load():
    saved = pickle.loads((FORMATS / "1" / "objects.pickle").read_bytes())
    assert saved["module"](torch.tensor([-2.0]))["y"].tolist() == [2]
    assert [port.name for port in saved["module"].inputs] == ["x"]
    assert saved["step"]("the model", -3) == 3
    assert saved["dims"] == (aitune_triton.BatchDim(max=4), aitune_triton.DynamicDim("length", 2, 9))
