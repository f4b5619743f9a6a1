"""Real runs of perf_analyzer. No test here depends on how fast the machine is."""

import json
import xml.etree.ElementTree as ET

import pytest

from tests.support.clients import connected
from tests.support.commands import build, linear, read_report, run

pytestmark = pytest.mark.xdist_group("perf")
BRIEF = ("--concurrency", "1", "--max-time", "1")


@pytest.fixture(scope="module")
def url(doubler):
    with connected(doubler) as client:
        yield client.server.url


@pytest.fixture(scope="module")
def measured(doubler, url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    flags = ["--url", url, "--report-dir", folder, "--junit", folder / "junit.xml"]
    run("perf", doubler, *BRIEF, *flags, GITHUB_STEP_SUMMARY=str(folder / "summary.md")).ok()
    return folder


def baseline(measured, path, speed, **changes):
    report = read_report(measured) | changes
    for load in report["performance"]:
        load |= {"throughput": load["throughput"] * speed, "p95_ms": load["p95_ms"] / speed}
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(report, indent=1).replace("\n", "\r\n").encode())
    return path


def test_perf_writes_every_report(measured):
    (load,) = read_report(measured)["performance"]
    assert load["throughput"] > 0
    assert 0 < load["p50_ms"] <= load["p90_ms"] <= load["p95_ms"] <= load["p99_ms"]
    assert (measured / "summary.md").read_text().strip() in (measured / "report.md").read_text()
    assert ET.parse(measured / "junit.xml").find(".//testcase") is not None


def test_a_regression_is_measured_again_and_then_fails(doubler, url, measured, tmp_path):
    flags = ["--baseline", baseline(measured, tmp_path / "report.json", 1000), "--junit", tmp_path / "junit.xml"]
    before = (tmp_path / "report.json").read_bytes()
    outcome = run("perf", doubler, *BRIEF, "--url", url, "--report-dir", tmp_path, *flags)
    assert outcome.code == 1
    assert "measuring again" in outcome.err
    assert len(ET.parse(tmp_path / "junit.xml").findall(".//failure")) == 2
    assert (tmp_path / "report.json").read_bytes() == before


def test_other_hardware_is_a_warning(doubler, url, measured, tmp_path):
    slow = baseline(measured, tmp_path / "bäse line.json", 0.001, hardware={"cpu": "other"})
    outcome = run("perf", doubler, *BRIEF, "--url", url, "--report-dir", tmp_path, "--baseline", slow).ok()
    assert "hardware differs" in outcome.said


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', "not JSON"])
def test_a_broken_baseline_is_no_pass(text, doubler, tmp_path):
    (tmp_path / "old.json").write_text(text)
    outcome = run("perf", doubler, "--report-dir", tmp_path, "--baseline", tmp_path / "old.json")
    assert (outcome.code, "old.json" in outcome.err) == (2, True)


def test_against_measures_both_and_absolute_gates_apply(doubler, copy_of_doubler, tmp_path):
    flags = ["--against", doubler, "--max-regression", "100000%", "--min-throughput", "1e-3", "--max-p99", "1e9"]
    run("perf", copy_of_doubler, *BRIEF, *flags).ok()
    names = {check["name"] for check in read_report(tmp_path)["checks"]}
    assert {"throughput at concurrency 1", "p99 at concurrency 1", "best throughput"} <= names


def with_a_graph_that_wins_narrowly():
    """A tiny model's race is a matter of chance."""
    from aitune_triton.tuning import module_tuner

    module_tuner.race = lambda candidates, *_: {name: [1.1 if name == "torch" else 1.0] * 3 for name in candidates}


def test_the_search_tries_settings_and_pytorch_itself(tmp_path):
    flags = ["--device=cpu", "--layout=glue", "--concurrency=1", "--search-time=600"]
    build(tmp_path, linear(), *flags, base=(), prepare=[with_a_graph_that_wins_narrowly]).ok()
    report = read_report(tmp_path)
    assert len(report["trials"]) >= 2
    assert any("eager PyTorch" in trial["description"] for trial in report["trials"])
    assert all(trial["ratio_range"] for trial in report["trials"][1:] if trial["ratio"])
    assert report["performance"][0]["time_spent"]
    assert "TensorRT was not tried" in " ".join(report["notes"])


def on_a_quiet_machine():
    from aitune_triton.perf import gain
    from aitune_triton.workflow import live_run

    gain.is_busy = live_run.is_busy = lambda: False


def test_a_default_build_compares_two_layouts_and_states_its_gain_from_paired_rounds(tmp_path):
    prepare = [on_a_quiet_machine, with_a_graph_that_wins_narrowly]
    said = build(tmp_path, linear(), "--device=cpu", "--concurrency=1", base=(), prepare=prepare).ok()
    report = read_report(tmp_path)
    ensemble, glue = report["trials"]
    assert ensemble["description"].startswith("an ensemble")
    assert report["layout"] == ("glue" if glue["outcome"] == "the new best" else "ensemble")
    gain, (least, most) = report["gain_over_eager"]["1"], report["gain_ranges"]["1"]
    assert 0 < least <= gain <= most
    assert f"{gain:.2f} ({least:.2f} to {most:.2f}) times with 1 client" in said.out
    assert not list((tmp_path / "repo").glob("*pytorch"))


def test_a_build_without_perf_claims_no_speed(doubler):
    report = read_report(doubler.parent)
    assert (report["gain_over_eager"], report["performance"], report["trials"]) == ({}, [], [])
    assert "was not measured: --no-perf" in (doubler.parent / "report.md").read_text()


def test_a_latency_budget_that_nothing_meets(tmp_path):
    flags = ["--backend=torch", "--concurrency=1", "--search-time=0", "--latency-budget=0.0001"]
    outcome = build(tmp_path, linear(), *flags, base=())
    assert (outcome.code, "best p95 reached" in outcome.err) == (1, True)
    assert not (tmp_path / "repo").exists()
