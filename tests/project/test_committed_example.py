from tests.support.clients import connected, infer, texts
from tests.support.commands import ROOT, run

COMMITTED = ROOT / "model_repository"


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_it_is_what_a_build_writes_today(tmp_path):
    flags = ["--name=tiny_text", "--backend=onnxruntime", "--device=cpu", "--no-perf"]
    run("build", "examples/tiny_text/model.py", "--out", tmp_path / "repo", *flags).ok()
    old, new = files(COMMITTED), files(tmp_path / "repo")
    assert old.keys() == new.keys()
    # The others hold times, library versions or the machine's name.
    stale = [name for name in old if name.endswith((".py", ".pbtxt", "serving.json")) and old[name] != new[name]]
    assert not stale, "run `make example`"
    assert sum(map(len, old.values())) < 1e6


def test_it_serves():
    with connected(COMMITTED) as client:
        answer = infer(client, {"text": texts("2 + 2000", "words")}, "tiny_text")
        run("verify", COMMITTED, "--url", client.server.url).ok()
    assert answer["label"].tolist() == [[b"digits"], [b"letters"]]
