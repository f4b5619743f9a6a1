import errno
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from aitune_triton.emit import publish as publishing
from aitune_triton.records.manifest import read_manifests
from aitune_triton.report.files import file_for_a_failure, report_file
from aitune_triton.validate.integrity import require_unchanged
from aitune_triton.workflow import building
from tests.support.clients import connected, scale_of, wait_until
from tests.support.commands import QUICK, build, linear, read_report, run, write_model


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def served_scale(repository, **options):
    require_unchanged(repository, read_manifests(repository))
    with connected(repository) as client:
        return scale_of(client, **options)


def test_a_rebuild_replaces_our_models_and_nothing_else(copy_of_doubler, tmp_path):
    theirs = {Path("notes.txt"): b"keep", Path("model__theirs/config.pbtxt"): b'name: "model__theirs"'}
    for path, data in theirs.items():
        (copy_of_doubler / path).parent.mkdir(exist_ok=True)
        (copy_of_doubler / path).write_bytes(data)
    build(tmp_path, linear(3), "--backend", "torch", "--no-perf", base=()).ok()
    assert theirs.items() <= contents(copy_of_doubler).items()
    assert sorted(path.name for path in copy_of_doubler.iterdir()) == ["model", "model__theirs", "notes.txt"]
    shutil.rmtree(copy_of_doubler / "model__theirs")
    assert served_scale(copy_of_doubler) == 3


def test_a_clash_with_someone_elses_model_is_refused(tmp_path):
    (tmp_path / "repo" / "model" / "1").mkdir(parents=True)
    (tmp_path / "repo" / "model" / "1" / "model.onnx").write_text("theirs")
    outcome = build(tmp_path, linear())
    assert (outcome.code, "--name" in outcome.err) == (2, True)
    assert list(contents(tmp_path / "repo").values()) == [b"theirs"]


def test_a_build_that_fails_validation_is_not_published(copy_of_doubler, tmp_path):
    before = contents(copy_of_doubler)
    only_served = "import os\ndef postprocess(model, y): return y + ('AITUNE_TRITON_PYTHON' in os.environ)"
    outcome = build(tmp_path, linear() + only_served, "--layout", "glue")
    assert outcome.code == 1
    assert "not PyTorch's" in read_report(tmp_path)["failure"]
    assert contents(copy_of_doubler) == before


def test_a_failed_build_leaves_the_report_of_what_is_served(doubler, tmp_path):
    file = Path(shutil.copy(doubler.parent / "report.json", tmp_path))
    assert file_for_a_failure(file).name == "report.failed.json"
    assert report_file(tmp_path, "model", doubler) == file
    assert report_file(tmp_path, "other", doubler).name == "report-other.json"


def test_versions_serve_side_by_side_or_nothing_changes(copy_of_doubler, tmp_path):
    build(tmp_path, linear(3), "--model-version", "2").ok()
    with connected(copy_of_doubler) as client:
        assert [scale_of(client, model_version=version) for version in ("1", "2", "")] == [2, 3, 3]
    before = contents(copy_of_doubler)
    outcome = build(tmp_path, linear(width=5), "--model-version", "3")
    assert (outcome.code, "cannot serve version" in outcome.err) == (2, True)
    assert contents(copy_of_doubler) == before


def test_after_each_step_of_publishing_the_old_or_the_new_model_serves(copy_of_doubler, tmp_path, monkeypatch):
    """A kill leaves one of these states."""
    from aitune_triton import build as build_live

    states = []

    def watched(step):
        def step_and_copy(*args):
            result = step(*args)
            if any(Path(path).parent == copy_of_doubler for path in args):
                states.append(shutil.copytree(copy_of_doubler, tmp_path / f"state{len(states)}"))
            return result

        return step_and_copy

    def publish(*args):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", watched(Path.rename))
            patch.setattr(publishing, "_exchange", watched(publishing._exchange))
            publishing.publish(*args)

    monkeypatch.setattr(building, "publish", publish)
    exec("import torch\nfrom torch import nn\n" + linear(3), model := {})
    options = {"backends": "onnxruntime", "device": "cpu", "perf": False, "layout": "glue"}
    build_live(model["load_model"](), model["sample_inputs"](), copy_of_doubler, **options)
    assert len(states) >= 4
    assert [scale for scale, _ in itertools.groupby(map(served_scale, states))] == [2, 3]


def test_a_full_disk_changes_nothing(copy_of_doubler, tmp_path):
    before = contents(copy_of_doubler)
    no_room = "import resource, signal\nsignal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    outcome = build(tmp_path, linear(3) + no_room + "resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))")
    assert outcome.code
    assert os.strerror(errno.EFBIG) in outcome.err
    assert contents(copy_of_doubler) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.py", "repo"]


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_build_stopped_while_it_validates_leaves_the_old_model_and_no_server(stop, copy_of_doubler, tmp_path):
    before, started = contents(copy_of_doubler), tmp_path / "started"
    hang = f"""
import os, time
if "AITUNE_TRITON_PYTHON" in os.environ:
    open({str(started)!r}, "w").close()
    time.sleep(600)
def run(model, input): return model(input)
"""
    write_model(tmp_path, linear(3) + hang)
    command = [sys.executable, "-m", "aitune_triton", "build", "model.py", "--out", "repo", "--backend=torch"]
    with subprocess.Popen([*command, "--no-perf"], cwd=tmp_path) as process:
        try:
            wait_until(started.exists)
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            getattr(process, stop)()
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    assert contents(copy_of_doubler) == before


def test_two_builds_into_one_folder_do_not_interleave(tmp_path):
    def build_scale(scale):
        write_model(tmp_path / str(scale), linear(scale))
        run("build", "model.py", "--out", tmp_path / "repo", "--report-dir=.", *QUICK, cwd=tmp_path / str(scale)).ok()

    with ThreadPoolExecutor() as pool:
        list(pool.map(build_scale, (3, 4)))
    assert served_scale(tmp_path / "repo") in (3, 4)
