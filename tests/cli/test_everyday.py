"""Two examples in one repository: built, served, called as `serve` says, and packaged."""

import json

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.support.clients import eager_pipeline, import_file, infer, texts
from tests.support.commands import QUICK, ROOT, run, serving

pytestmark = pytest.mark.xdist_group("everyday")
pytest.importorskip("sklearn")


def example(name):
    return import_file(ROOT / "examples" / name / "model.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everyday")
    for name, flags in (("tabular", QUICK), ("reranker", ("--backend=torch", "--no-perf"))):
        run("build", ROOT / "examples" / name / "model.py", "--name", name, "--out", folder / "repo", *flags).ok()
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder / "repo", "--", "--id=everyday", entries=2) as served:
        yield served


def test_the_printed_calls_get_pytorchs_answers(served):
    tabular, reranker = example("tabular"), example("reranker")
    scores = eager_pipeline(reranker)(reranker.sample_inputs()[0])["score"]
    churn = eager_pipeline(tabular)(tabular.sample_inputs()[0])["churn"]
    answers = list(map(json.loads, served.pasted()))
    for answer, (name, expected) in zip(answers, [("score", scores)] * 2 + [("churn", churn)] * 2, strict=True):
        np.testing.assert_allclose(np.ravel(answer[name]), expected, rtol=1e-3, atol=1e-4)


def test_serve_shows_the_wire_and_passes_flags_on(served):
    assert "Input customer.age: INT64 [-1, 1]" in served.said
    assert "1024 rows a request" in served.said
    assert torch.cuda.is_available() or "CUDA driver" not in served.log.read_text()
    with triton.InferenceServerClient(served.url) as client:
        assert client.get_server_metadata().name == "everyday"


def test_an_ensemble_takes_a_thousand_rows_and_passes_a_refusal_on(served):
    tabular = example("tabular")
    frame = tabular.customers(1000, seed=9)
    arrays = {f"customer.{name}": frame[[name]].to_numpy() for name in ("age", "spend")}
    with triton.InferenceServerClient(served.url) as client:
        assert client.get_model_config("tabular").config.platform == "ensemble"
        churn = infer(client, arrays | {"customer.plan": texts(*frame["plan"])}, "tabular")["churn"]
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*'customer\.plan' must be one of"):
            infer(client, arrays | {"customer.plan": texts(*["gold"] * 1000)}, "tabular")
    np.testing.assert_allclose(churn[:, 0], eager_pipeline(tabular)({"customer": frame})["churn"], rtol=1e-3)


def test_each_model_has_its_report_and_package_takes_both(folder):
    names = [json.loads((folder / file).read_text())["name"] for file in ("report.json", "report-reranker.json")]
    assert names == ["tabular", "reranker"]
    run("package", folder / "repo", "--out", folder / "deploy").ok()
    assert {path.name for path in (folder / "deploy").glob("client*")} == {"client_reranker.py", "client_tabular.py"}
    requirements = (folder / "deploy" / "requirements.txt").read_text()
    assert all(pin in requirements for pin in (f"numpy=={np.__version__}", "pandas==", "transformers=="))
