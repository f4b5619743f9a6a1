"""A new version each week, on a server that keeps answering."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton

from tests.support.clients import connected, infer, scale_of, wait_until
from tests.support.commands import build, linear, read_report, run, serving, without_validation

IN_PYTORCH = ("--backend=torch", "--device=cpu", "--no-perf")


@contextlib.contextmanager
def steady_clients(url, count=2):
    """Yields, for each client, the answers that it has had so far. A request that fails is raised at the end."""
    is_over, answers = threading.Event(), [[] for _ in range(count)]

    def keep_asking(seen):
        with triton.InferenceServerClient(url) as client:
            while not is_over.wait(0.01):
                seen.append(scale_of(client))

    with ThreadPoolExecutor(count) as pool:
        clients = [pool.submit(keep_asking, seen) for seen in answers]
        try:
            wait_until(lambda: all(answers))
            yield answers
        finally:
            is_over.set()
            for client in clients:
                client.result()


def test_add_check_switch_roll_back_and_prune_without_a_failed_request(tmp_path):
    repository = tmp_path / "repo"
    build(tmp_path, linear(2), prepare=[without_validation]).ok()
    assert read_report(tmp_path)["layout"] == "ensemble"
    with (
        serving(repository, "--watch") as served,
        triton.InferenceServerClient(served.url) as client,
        steady_clients(served.url) as answers,
    ):

        def switch_to(version, scale):
            assert f"version {version} (" in run("versions", repository, f"--switch={version}").ok().out
            assert scale_of(client) == scale
            wait_until(lambda: all(seen[-1] == scale for seen in answers), seconds=20)

        refused = build(tmp_path, linear(3))
        assert (refused.code, "--model-version 2" in refused.err) == (2, True)
        fragile = f"{linear(3)}\nimport os\nassert not os.path.exists({str(tmp_path / 'broken')!r})"
        added = build(tmp_path, fragile, "--model-version=2", "--layout=glue", prepare=[without_validation]).ok()
        assert "version 2 (glue): on standby" in added.err
        assert "version 2:" in run("verify", repository, "--model-version=2").ok().out
        assert scale_of(client) == 2
        (tmp_path / "broken").touch()
        failed = run("versions", repository, "--switch=2")
        assert (failed.code, "The switch was undone" in failed.err) == (1, True), failed.said
        (tmp_path / "broken").unlink()
        switch_to(2, 3)
        assert "edited" not in run("verify", repository, "--url", served.url).ok().said
        switch_to(1, 2)
        assert "edited" not in run("verify", repository, "--url", served.url).ok().said
        assert run("versions", repository, "--prune=1").code == 2
        assert run("versions", repository, "--switch=2", "--prune=1").ok().out == "model, version 2 (glue): current\n"
        wait_until(lambda: all(seen[-1] == 3 for seen in answers), seconds=20)
    assert [[scale for scale, _ in itertools.groupby(seen)] for seen in answers] == [[2, 3, 2, 3]] * 2
    assert sorted(path.name for path in repository.iterdir()) == ["model", "model__v2__model"]
    assert served.process.returncode == 0


@pytest.fixture
def first_version(tmp_path):
    """A glue that warms up, and that refuses large numbers."""
    picky = "def run(model, input):\n    assert input.abs().max() < 100\n    return model(input)"
    build(tmp_path, linear(2) + picky, base=IN_PYTORCH, prepare=[without_validation]).ok()
    return tmp_path / "repo"


def add(folder, source, version):
    return build(folder, source, f"--model-version={version}", base=IN_PYTORCH, prepare=[without_validation]).ok()


def test_each_version_keeps_its_warm_up_and_its_edits(first_version, tmp_path):
    config = first_version / "model" / "config.pbtxt"
    config.write_text(config.read_text() + "# Edited by the operator.\n")
    assert "is served alone" in add(tmp_path, linear(3).replace("torch.randn", "1000 + torch.randn"), 2).err
    assert ("model_warmup" in config.read_text(), "Edited" in config.read_text()) == (True, False)
    listed = run("versions", first_version).ok().out.splitlines()
    assert [line.rpartition(": ")[2] for line in listed] == ["on standby", "current"]
    run("versions", first_version, "--switch=1").ok()
    assert all(words in config.read_text() for words in ("Edited by the operator", "model_warmup"))
    add(tmp_path, linear(4), 1)
    with connected(first_version) as client:
        assert scale_of(client) == 4
    run("package", first_version, "--out", tmp_path / "deploy").ok()
    copy = tmp_path / "deploy" / "model_repository" / "model"
    assert ([path.name for path in copy.glob("[0-9]")], len(list(copy.glob("warmup/*")))) == (["1"], 1)


def test_glues_serve_side_by_side_and_pruning_waits_for_a_request_from_before_the_switch(tmp_path):
    """The glue of version 1 calls its graph, a model of its own, only after the prune has begun."""
    waits = f"""
import pathlib, time
def preprocess(model, input):
    if input[0, 0] == 7:
        pathlib.Path({str(tmp_path / "arrived")!r}).touch()
        while not pathlib.Path({str(tmp_path / "go")!r}).exists():
            time.sleep(0.05)
    return dict(input=input)
"""
    repository = tmp_path / "repo"
    build(tmp_path, linear(2) + waits, "--layout=glue", prepare=[without_validation]).ok()
    with (
        serving(repository, "--watch") as served,
        triton.InferenceServerClient(served.url) as client,
        ThreadPoolExecutor(2) as pool,
    ):
        family = psutil.Process(served.process.pid).children(recursive=True)
        build(tmp_path, linear(3), "--model-version=2", prepare=[without_validation]).ok()
        try:
            early = pool.submit(infer, client, {"input": np.full((1, 4), 7, "f")})
            wait_until((tmp_path / "arrived").exists)
            wait_until(lambda: client.is_model_ready("model__v2__model"))
            assert all(member.is_running() for member in family)
            run("versions", repository, "--switch=2").ok()
            assert [scale_of(client, model_version=version) for version in ("1", "2", "")] == [2, 3, 3]
            pruning = pool.submit(run, "versions", repository, "--prune=1")
            wait_until(lambda: not client.is_model_ready("model", "1"))
            assert not wait([pruning], timeout=4).done
        finally:
            (tmp_path / "go").touch()
        assert early.result()["output"].tolist() == [[14] * 4]
        pruning.result().ok()
    assert sorted(path.name for path in repository.iterdir()) == ["model", "model__v2__model"]
