import shutil
import site
import subprocess
import sys
import venv
from dataclasses import replace

import kubernetes_validate
import psutil
import pytest
import yaml

from aitune_triton.runtime.serving.supervisor import PYTHON_VARIABLE
from aitune_triton.server import lifetime as server
from tests.support.clients import connected
from tests.support.commands import run

pytestmark = pytest.mark.xdist_group("hostile")


@pytest.fixture(scope="module")
def deploy(hostile_build):
    run("package", hostile_build / "repo", "--out", hostile_build / "deploy").ok()
    return hostile_build / "deploy"


def documents(path):
    return {document["kind"]: document for document in yaml.safe_load_all(path.read_text())}


def test_the_manifests_fit_the_schemas_of_kubernetes(deploy):
    manifests = documents(deploy / "kubernetes.yaml")
    assert set(manifests) == {"Deployment", "Service", "HorizontalPodAutoscaler"}
    predictor = documents(deploy / "kserve.yaml")["InferenceService"]["spec"]["predictor"]
    pod = {key: predictor[key] for key in ("containers", "volumes", "securityContext")}
    for manifest in (*manifests.values(), {"apiVersion": "v1", "kind": "Pod", "spec": pod}):
        kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_the_image_and_compose_file(deploy):
    assert "\nUSER 10001\n" in (deploy / "Dockerfile").read_text()
    assert int(yaml.safe_load((deploy / "compose.yaml").read_text())["services"]["triton"]["shm_size"][:-1]) >= 64


def test_the_client_is_typed_and_gets_an_answer(deploy):
    with connected(deploy / "model_repository") as client:
        assert "Answer(" in subprocess.check_output(
            [sys.executable, deploy / "client.py", client.server.url], text=True
        )
    command = [sys.executable, "-m", "mypy", "--ignore-missing-imports", "--follow-imports=skip", "client.py"]
    subprocess.run(command, cwd=deploy, check=True)


def test_a_file_of_the_users_own_is_not_replaced(hostile_build, tmp_path):
    (tmp_path / "Dockerfile").write_text("mine")
    assert run("package", hostile_build / "repo", "--out", tmp_path).code == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_it_serves_from_an_environment_of_only_its_requirements(deploy, tmp_path, monkeypatch):
    venv.create(tmp_path / "env", symlinks=True)
    install = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python", "install", "-q", "--no-compile"]
    subprocess.run([*install, "-r", deploy / "requirements.txt"], check=True)
    usual = server.tritonserver

    def as_in_the_image(given, scratch, table):
        program = usual(given, scratch, table)
        # Triton's own Python has nothing but NumPy 1.x, which is the first line.
        (paths,) = scratch.rglob("user.pth")
        paths.write_text(paths.read_text().splitlines()[0])
        # The embedded backend stands in for the native one, which brings its own ONNX Runtime.
        for backend in scratch.glob("pytriton/tritonserver/backends/onnxruntime/model.py"):
            backend.write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n{backend.read_text()}")
        return replace(program, environment=program.environment | {PYTHON_VARIABLE: f"{tmp_path}/env/bin/python"})

    monkeypatch.setattr(server, "tritonserver", as_in_the_image)
    with connected(deploy / "model_repository") as client:
        run("verify", deploy / "model_repository", "--url", client.server.url).ok()
        children = psutil.Process(client.server.process_id).children(recursive=True)
        assert any(f"{tmp_path}/env" in m.path and "libtorch" in m.path for c in children for m in c.memory_maps())
    assert "onnx" not in (deploy / "requirements.txt").read_text()
    shutil.rmtree(tmp_path / "env")
