import xml.etree.ElementTree as ET
from dataclasses import replace

import pytest

from aitune_triton.perf.regression import check_loads, check_pairs, most_favourable
from aitune_triton.records.options import RegressionLimits
from aitune_triton.records.report import Check, Load, Report
from aitune_triton.report.files import write_reports
from aitune_triton.report.terminal import print_measurement
from aitune_triton.runtime.values.storage import read_json
from tests.support.commands import ROOT


def load(throughput=100, p95=10, spread=0):
    rounds = [tuple(value * (1 + side * spread) for side in (-1, 0, 1)) for value in (throughput, p95)]
    return Load(1, throughput, 5, 8, p95, 20, True, *rounds)


@pytest.mark.parametrize(
    ("now", "options", "failed"),
    [
        (load(91, 10.9), RegressionLimits(), []),
        (load(200, 5), RegressionLimits(), []),
        (load(85), RegressionLimits(), ["throughput at concurrency 1"]),
        (load(p95=12), RegressionLimits(), ["p95 at concurrency 1"]),
        (load(85), RegressionLimits(max_regression=0.2), []),
        (load(85, spread=0.2), RegressionLimits(), []),
        (load(50, spread=0.2), RegressionLimits(), ["throughput at concurrency 1"]),
        (load(), RegressionLimits(max_p99=19, min_throughput=101), ["p99 at concurrency 1", "best throughput"]),
    ],
)
def test_a_regression_is_beyond_both_the_allowance_and_the_noise(now, options, failed):
    assert [check.name for check in check_loads([now], [load()], options) if check.failed] == failed


@pytest.mark.parametrize(
    ("speeds", "verdict"),
    [
        ((97, 100, 103), "passed"),
        ((300, 400, 500), "passed"),
        ((50, 100, 200), "inconclusive"),
        ((40, 80, 160), "inconclusive"),
        ((30, 50, 85) * 3, "failed"),
    ],
)
def test_noise_that_could_hide_a_regression_is_no_pass(speeds, verdict):
    ours, rival = (
        Load(1, 1, 1, 1, 1, 1, False, rounds, (10,) * len(speeds)) for rounds in (speeds, (100,) * len(speeds))
    )
    assert [check.verdict for check in check_pairs([(ours, rival)], 0.1)] == [verdict, "passed"]


def test_the_most_favourable_measurement_counts():
    passed, failed, unsure = Check("p95", True, ""), Check("p95", False, ""), Check("p95", False, "", inconclusive=True)
    assert most_favourable([failed, passed, unsure]) is passed
    assert most_favourable([unsure, failed]) is unsure


def test_no_report_shows_a_noisy_comparison_as_passed(tmp_path, capsys):
    checks = check_loads([load(spread=0.65)], [load()], RegressionLimits())
    report = replace(read_json(ROOT / "tests/formats/2/report.json", Report), checks=checks)
    write_reports(report, tmp_path / "report.json", tmp_path / "junit.xml")
    print_measurement(report, tmp_path / "report.json")
    said = capsys.readouterr().out
    assert "Inconclusive: throughput at concurrency 1" in said
    assert "Passed" not in said
    assert "| p95 at concurrency 1 | **inconclusive** |" in (tmp_path / "report.md").read_text()
    assert 'id="verdict">Inconclusive' in (tmp_path / "report.html").read_text()
    suite = ET.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("failures"), len(suite.findall(".//skipped"))) == ("0", 2)
