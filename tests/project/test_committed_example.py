from tests.support.clients import connected, infer, texts
from tests.support.commands import ROOT, run

COMMITTED = ROOT / "model_repository"


def configs(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.glob("*/config.pbtxt")}


def test_its_models_are_those_that_a_build_writes_today(tmp_path):
    flags = ["--name=tiny_text", "--backend=onnxruntime", "--device=cpu", "--no-perf"]
    run("build", "examples/tiny_text/model.py", "--out", tmp_path / "repo", *flags).ok()
    assert configs(COMMITTED) == configs(tmp_path / "repo"), "run `make example`"


def test_it_links_to_the_runtime_in_place_of_a_copy():
    runtimes = {path.resolve() for path in COMMITTED.glob("*/1/aitune_triton/runtime")}
    assert runtimes == {ROOT.resolve() / "aitune_triton" / "runtime"}, "run `make example`"


def test_it_serves():
    with connected(COMMITTED) as client:
        answer = infer(client, {"text": texts("2 + 2000", "words")}, "tiny_text")
        run("verify", COMMITTED, "--url", client.server.url).ok()
    assert answer["label"].tolist() == [[b"digits"], [b"letters"]]
