"""One repository with a tiny model for each route, and one `serve` for all the tests here."""

import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from aitune_triton.server.lifetime import free_ports
from tests.support.clients import eager_pipeline, import_file
from tests.support.commands import QUICK, run, serving, without_validation

MODELS = Path(__file__).with_name("models")
KEY = "the key of the tests"

# Someone else's model, which has no signature: it adds up the numbers of each sequence.
TOTAL_CONFIG = """
backend: "python"
max_batch_size: 1
input { name: "x" data_type: TYPE_INT32 dims: [1] }
output { name: "total" data_type: TYPE_INT32 dims: [1] }
sequence_batching { oldest { max_candidate_sequences: 8 } max_sequence_idle_microseconds: 60000000 }
instance_group { kind: KIND_CPU }
"""
TOTAL_CODE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    totals = {}

    def execute(self, requests):
        return [self.answer(request, request.inputs()[0].as_numpy()) for request in requests]

    def answer(self, request, x):
        if (x < 0).any():
            return pb.InferenceResponse(error=pb.TritonError("the queue is full", pb.TritonError.UNAVAILABLE))
        starts = request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        total = self.totals[request.correlation_id()] = x + (0 if starts else self.totals[request.correlation_id()])
        return pb.InferenceResponse([pb.Tensor("total", total)])
"""


@dataclass(frozen=True)
class Gateway:
    """A running gateway, called without any client library."""

    port: int
    key: str = KEY
    served: object = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, path, body=None, headers=None):
        """Returns the status, and the body as JSON if it is that."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}", **(headers or {})}
        try:
            reply = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers))
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            is_json = reply.headers.get_content_type() == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read().decode()


@pytest.fixture(scope="session")
def repository(tmp_path_factory, own_cache):
    repository = tmp_path_factory.mktemp("gateway") / "repo"
    for model in sorted(MODELS.glob("*.py")):
        in_pytorch = ("--backend=torch", "--device=cpu", "--no-perf")
        flags = (*QUICK, "--layout=ensemble", "--max-batch-size=4") if model.stem == "embed" else in_pytorch
        run("build", model, "--out", repository, *flags, prepare=[without_validation]).ok()
    (repository / "total" / "1").mkdir(parents=True)
    (repository / "total" / "config.pbtxt").write_text(TOTAL_CONFIG)
    (repository / "total" / "1" / "model.py").write_text(TOTAL_CODE)
    return repository


@pytest.fixture(scope="session")
def gateway(repository):
    port = free_ports().http
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AITUNE_TRITON_API_KEY", KEY)
        flags = [f"--api-port={port}", "--max-body-size=1", "--", "--disable-auto-complete-config"]
        with serving(repository, *flags) as served:
            patch.undo()
            yield Gateway(port, served=served)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def in_pytorch():
    """Calls one of the models in this process."""
    pipelines = {model.stem: eager_pipeline(import_file(model)) for model in MODELS.glob("*.py")}

    def call(name, seed=0, **arguments):
        torch.manual_seed(seed)
        return pipelines[name](arguments)

    return call
