"""The gateway in what `package` writes."""

import subprocess
import sys

import kubernetes_validate
import openai
import pytest
import yaml

from aitune_triton.server.lifetime import free_ports
from tests.server.image import as_in_the_image
from tests.support.commands import run

pytestmark = pytest.mark.xdist_group("gateway")


@pytest.fixture(scope="module")
def deploy(repository):
    run("package", repository, "--name=chat", "--out", repository.with_name("deploy")).ok()
    return repository.with_name("deploy")


def test_the_files_route_to_it_and_pass_on_its_key(deploy):
    service = yaml.safe_load((deploy / "compose.yaml").read_text())["services"]["triton"]
    assert "127.0.0.1:9000:9000" in service["ports"]
    assert service["environment"] == {"AITUNE_TRITON_API_KEY": None}
    deployment, exposed, _ = yaml.safe_load_all((deploy / "kubernetes.yaml").read_text())
    kubernetes_validate.validate(deployment, "1.33", strict=True)
    assert {"name": "api", "port": 9000, "targetPort": "api"} in exposed["spec"]["ports"]
    (container,) = yaml.safe_load((deploy / "kserve.yaml").read_text())["spec"]["predictor"]["containers"]
    assert container["ports"] == [{"name": "http1", "containerPort": 9000}]
    assert container["env"][-1]["valueFrom"]["secretKeyRef"]["name"] == "chat-api-key"
    assert 'ENV AITUNE_TRITON_GATEWAY="--host=0.0.0.0 --api-port=9000"' in (deploy / "Dockerfile").read_text()
    assert all(f"\n{name}==" in (deploy / "requirements.txt").read_text() for name in ("starlette", "grpcio"))


def test_the_image_runs_it_and_finishes_a_stream_on_sigterm(deploy, in_pytorch, tmp_path, monkeypatch):
    port, messages = free_ports().http, [{"role": "user", "content": str(tmp_path / "progress")}]
    monkeypatch.setenv("AITUNE_TRITON_GATEWAY", f"--api-port={port}")
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=8)
    with as_in_the_image(deploy.parent) as served:
        stream = client.chat.completions.create(model="chat", messages=messages, max_tokens=150, stream=True)
        served.process.terminate()
        text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        assert served.process.wait(30) == 0, served.log.read_text()
    assert len(text) == 150
    assert text[:5] == "".join(piece.get("text", "") for piece in in_pytorch("chat", messages=messages, max_tokens=5))


def test_a_model_with_sequences_gets_one_replica_and_a_client_that_sends_them(repository, gateway, tmp_path):
    run("package", repository, "--name=remember", "--out", tmp_path).ok()
    deployment, _ = yaml.safe_load_all((tmp_path / "kubernetes.yaml").read_text())
    kubernetes_validate.validate(deployment, "1.33", strict=True)
    assert (deployment["spec"]["replicas"], deployment["spec"]["strategy"]) == (1, {"type": "Recreate"})
    assert yaml.safe_load((tmp_path / "kserve.yaml").read_text())["spec"]["predictor"]["maxReplicas"] == 1
    printed = subprocess.check_output([sys.executable, tmp_path / "client.py", gateway.served.url], text=True)
    assert len(set(printed.splitlines())) == 3  # The same input three times.
