"""Each file in `kinds/` is a kind of user code: built, moved away from its source, served, and compared with PyTorch.

Its `EXPECT` gives the least number of ONNX models that must run, and may give the layout, whether the entry merges
requests, and words that the build must say. Each is served both ways: with its graphs as Triton models, and with the
same graphs in the glue's own process. One server checks both, on the builds' own calls and on the kind's.
"""

import pytest

from tests.support.clients import assert_serves, connected, counted, eager_pipeline, import_file, wait_until
from tests.support.commands import KINDS, build, keep_graphs_in_the_glue, read_report, run, without_validation


@pytest.mark.parametrize("path", sorted(KINDS.glob("*.py")), ids=lambda path: path.stem)
def test_the_repository_answers_as_pytorch_does(path, tmp_path):
    outcome = build(tmp_path / "source", path, prepare=[without_validation]).ok()
    report = read_report(tmp_path / "source")
    build(tmp_path / "source", path, "--name=inside", prepare=[without_validation, keep_graphs_in_the_glue]).ok()
    repository = (tmp_path / "source" / "repo").rename(tmp_path / "moved")
    (tmp_path / "source" / "model.py").unlink()
    kind = import_file(path)
    pipeline = eager_pipeline(kind)

    with connected(repository) as client:
        requests = kind.requests()
        ran = assert_serves(client, repository, pipeline, requests)
        configs = [client.get_model_config(name).config for name in ran]
        assert assert_serves(client, repository, pipeline, requests, name="inside") == ["inside"]
        in_graphs = 'aitune_module_calls_total.*model="inside".*route="graph"'
        wait_until(lambda: counted(client.server.metrics_url, in_graphs) >= kind.EXPECT["graphs"], 10)
        for name in ("model", "inside"):
            run("verify", repository, "--name", name, "--url", client.server.url).ok()

    assert sum(config.backend == "onnxruntime" for config in configs) >= kind.EXPECT["graphs"], outcome.said
    assert report["layout"] == kind.EXPECT.get("layout", report["layout"]), outcome.said
    assert kind.EXPECT.get("says", "") in outcome.said
    if "merges" in kind.EXPECT:
        first = next(config for config in configs if config.name in ("model__preprocess", "model") and config.backend)
        assert first.HasField("dynamic_batching") == kind.EXPECT["merges"], outcome.said
