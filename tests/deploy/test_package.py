import re
import shutil
import site
import subprocess
import sys
import venv
from dataclasses import replace
from types import SimpleNamespace

import kubernetes_validate
import psutil
import pytest
import yaml

from aitune_triton.deploy import image_fit
from aitune_triton.deploy.files import write_deployment
from aitune_triton.deploy.requirements import Requirements
from aitune_triton.records.manifest import read_manifests
from aitune_triton.records.options import PackageOptions
from aitune_triton.runtime.relay.supervisor import PYTHON_VARIABLE
from aitune_triton.server import lifetime as server
from tests.support.clients import connected
from tests.support.commands import run

pytestmark = pytest.mark.xdist_group("hostile")

IMAGE, GREETING = "registry.example:5000/team/model:1.2", 'a: "b" #$(HOME) ${c}\n名'
# What Knative's validator allows with its default features. KServe hands the pod to it, unless it is in Standard mode.
KNATIVE_POD = {"containers", "volumes", "serviceAccountName", "imagePullSecrets", "enableServiceLinks"}
KNATIVE_CONTAINER = {"name", "image", "command", "args", "env", "ports", "resources", "securityContext", "volumeMounts"}
KNATIVE_CONTAINER |= {"startupProbe", "readinessProbe", "livenessProbe"}


@pytest.fixture(scope="module")
def deploy(hostile_build):
    flags = [f"--image={IMAGE}", "--namespace=team-7", f"--env=GREETING={GREETING}", "--env=on=no"]
    run("package", hostile_build / "repo", "--out", hostile_build / "deploy", *flags).ok()
    return hostile_build / "deploy"


def documents(path):
    return {document["kind"]: document for document in yaml.safe_load_all(path.read_text())}


def test_the_manifests_fit_the_schemas_of_kubernetes(deploy):
    manifests = documents(deploy / "kubernetes.yaml")
    assert set(manifests) == {"Deployment", "Service", "HorizontalPodAutoscaler"}
    predictor = documents(deploy / "kserve.yaml")["InferenceService"]["spec"]["predictor"]
    pod = {key: predictor[key] for key in ("containers", "volumes")}
    for manifest in (*manifests.values(), {"apiVersion": "v1", "kind": "Pod", "spec": pod}):
        kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_the_inference_service_follows_the_validators_of_kserve_and_knative(deploy):
    predictor = documents(deploy / "kserve.yaml")["InferenceService"]["spec"]["predictor"]
    (container,) = predictor["containers"]
    assert predictor.keys() - {"minReplicas", "maxReplicas"} <= KNATIVE_POD
    assert container.keys() <= KNATIVE_CONTAINER
    assert [port["name"] for port in container["ports"]] == ["http1"]
    assert {"name": "PROTOCOL", "value": "v2"} in container["env"]
    assert container["readinessProbe"]["periodSeconds"]  # Without it, a timeout is refused.
    # KServe fills in a missing limit with one core and 2 GiB, and a request above its limit is refused.
    requests, limits = (container["resources"][kind] for kind in ("requests", "limits"))
    assert all(int(requests[key].rstrip("Mi")) <= int(limits[key].rstrip("Mi")) for key in ("cpu", "memory"))


def test_the_options_reach_every_file_as_text(deploy):
    service = yaml.safe_load((deploy / "compose.yaml").read_text())["services"]["triton"]
    manifests = documents(deploy / "kubernetes.yaml") | documents(deploy / "kserve.yaml")
    pods = manifests["Deployment"]["spec"]["template"]["spec"], manifests["InferenceService"]["spec"]["predictor"]
    environment = {"GREETING": GREETING.replace("$", "$$"), "on": "no"}
    assert (service["image"], service["environment"]) == (IMAGE, environment)
    assert {manifest["metadata"]["namespace"] for manifest in manifests.values()} == {"team-7"}
    for (container,) in (pod["containers"] for pod in pods):
        assert container["image"] == IMAGE
        assert {variable["name"]: variable["value"] for variable in container["env"]}.items() >= environment.items()


@pytest.mark.parametrize(
    "flag",
    [
        "--image=Upper",
        "--image=a\nb",
        "--namespace=a.b",
        "--env=PYTHONPATH=/x",
        "--env=A=\x7f",
        "--env=A",
        "--extra-index-url=https://me:secret@index.example",
    ],
)
def test_a_bad_option_is_refused(flag, hostile_build, tmp_path):
    outcome = run("package", hostile_build / "repo", "--out", tmp_path / "deploy", flag)
    assert outcome.code == 2
    assert flag.partition("=")[0] in outcome.err
    assert not (tmp_path / "deploy").exists()


def test_plans_tie_the_files_to_their_tensorrt_and_their_gpu(hostile_build, tmp_path):
    (manifest,) = read_manifests(hostile_build / "repo")
    plans = {"part": {"tensorrt": "10.13.3.9.post1", "gpu": "NVIDIA H100 PCIe (compute capability 9.0)"}}
    manifests, options = [replace(manifest, device="cuda:1", plans=plans)], PackageOptions(tmp_path)
    warnings = write_deployment(hostile_build / "repo", manifests, Requirements({}, [], 1 << 30), options).warnings
    assert all(words in " ".join(warnings) for words in ("has a TensorRT 11", "takes 2 GPUs"))
    (check,) = re.findall(r"^RUN (case .*)", (tmp_path / "Dockerfile").read_text(), re.MULTILINE)
    for version, code in (("10.13.3.9", 0), ("10.13.3.9+cuda13.0", 0), ("10.13.3.91", 1), ("", 1)):
        assert subprocess.run(["/bin/sh", "-c", check], env={"TRT_VERSION": version}).returncode == code
    pod = documents(tmp_path / "kubernetes.yaml")["Deployment"]["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-H100-PCIe"}
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    test_the_manifests_fit_the_schemas_of_kubernetes(tmp_path)
    test_the_inference_service_follows_the_validators_of_kserve_and_knative(tmp_path)
    test_the_compose_file_fits_its_schema(tmp_path)


def test_the_image_gets_the_python_and_the_torch_of_the_build(hostile_build, tmp_path, monkeypatch):
    repository, requirements = hostile_build / "repo", Requirements({"torch": "2.13.0"}, [], 1 << 30, "cu128")
    monkeypatch.setattr(image_fit, "sys", SimpleNamespace(version_info=(3, 14, 0)))
    assert not write_deployment(repository, read_manifests(repository), requirements, PackageOptions(tmp_path)).warnings
    steps = re.findall(r"^RUN (.*)", (tmp_path / "Dockerfile").read_text(), re.MULTILINE)
    assert "--target /opt/uv uv==" in steps[0]
    assert steps[1].endswith("--python 3.14 /opt/model")
    assert "--python /opt/model/bin/python --torch-backend cu128 -r" in steps[2]


def test_the_compose_file_fits_its_schema(deploy):
    pytest.importorskip("check_jsonschema")
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    subprocess.run([*command, deploy / "compose.yaml"], check=True)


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
        run("verify", deploy.with_name("repo"), "--url", client.server.url).ok()
        children = psutil.Process(client.server.process_id).children(recursive=True)
        assert any(f"{tmp_path}/env" in m.path and "libtorch" in m.path for c in children for m in c.memory_maps())
    assert "onnx" not in (deploy / "requirements.txt").read_text()
    shutil.rmtree(tmp_path / "env")
