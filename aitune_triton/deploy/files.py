"""Renders the deployment files, and puts a copy of the model beside them."""

import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import BadInputError
from ..records.manifest import CALLS_FILE, Manifest
from ..records.releases import find_release
from ..records.stored_calls import read_calls
from ..runtime.specs import SERVING_FILE, Serving
from ..runtime.values.device_names import gpu_index
from ..runtime.values.limits import MOST_REQUEST_BYTES
from ..runtime.values.storage import read_json
from ..templating import render
from .client import client_tensors, example_arrays

_TEXT_FILES = ("Dockerfile", "requirements.txt", "compose.yaml", "kubernetes.yaml", "kserve.yaml")
_SIGN = "# Written by aitune-triton package, which replaces it."
_MODELS_FOLDER = "model_repository"
_COPY_SIGN = "copied-by-aitune-triton"
_PYTHON_PROCESS_BYTES = 1 << 30


@dataclass(frozen=True)
class Deployment:
    """What the user has to be told of the files."""

    clients: list[Path]
    warnings: list[str]


def _client_files(out: Path, manifests: Sequence[Manifest]) -> list[tuple[Manifest, Path, Path]]:
    """For the newest version of each entry: its client, and that client's example."""
    newest = {manifest.name: manifest for manifest in manifests}
    endings = {name: f"_{name}" if len(newest) > 1 else "" for name in newest}
    return [(newest[name], out / f"client{end}.py", out / f"example_request{end}.npz") for name, end in endings.items()]


def require_replaceable(out: Path, repository: Path, manifests: Sequence[Manifest]) -> None:
    clients = {example: client for _, client, example in _client_files(out, manifests)}

    def is_ours(path: Path) -> bool:
        if path.name == _MODELS_FOLDER:
            return path.resolve() == repository or (path / _COPY_SIGN).exists()
        if path in clients:
            return zipfile.is_zipfile(path) and clients[path].exists()
        return path.is_file() and path.read_bytes().startswith(_SIGN.encode())

    for path in (*(out / name for name in (*_TEXT_FILES, _MODELS_FOLDER)), *clients, *clients.values()):
        if path.exists() and not is_ours(path):
            raise BadInputError(f"{path} was not written by `package`, and would be lost. Choose another --out.")


def write_deployment(out: Path, repository: Path, manifests: Sequence[Manifest], pins: Mapping[str, str]) -> Deployment:
    models = sorted({model for manifest in manifests for model in manifest.models})
    clients = _client_files(out, manifests)
    newest = [manifest for manifest, _, _ in clients]
    values = {
        "sign": _SIGN,
        "pins": pins,
        "manifest": max(newest, key=lambda manifest: manifest.triton_release),
        "resource": _resource_name("-".join(manifest.name for manifest in newest)),
        "has_workers": all(manifest.has_workers for manifest in manifests),
        **_needs(repository, manifests, newest, models),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name in _TEXT_FILES:
        (out / name).write_text(render(f"deploy/{name}.j2", **values), encoding="utf-8")
    for manifest, client, example in clients:
        _write_client(repository, manifest, client, example)
    if (out / _MODELS_FOLDER).resolve() != repository:
        _copy_models(repository, models, out / _MODELS_FOLDER)
    return Deployment([client for _, client, _ in clients], _python_warnings(repository, manifests))


def _resource_name(name: str) -> str:
    """As Kubernetes allows."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return (plain if plain[:1].isalpha() else f"model-{plain}")[:40].rstrip("-")


def _needs(
    repository: Path, manifests: Sequence[Manifest], newest: Sequence[Manifest], models: Sequence[str]
) -> dict[str, object]:
    shared_memory = sum(manifest.shared_memory_bytes for manifest in manifests)
    on_disk = sum(path.stat().st_size for model in models for path in (repository / model).rglob("*"))
    processes = sum(len(manifest.python_folders) * manifest.settings.instances for manifest in manifests)
    indices = [index for manifest in newest if (index := gpu_index(manifest.device)) is not None]
    gpu = next((built_with["gpu"] for manifest in newest for built_with in manifest.plans.values()), None)
    return {
        # A limit costs nothing until it is used, so it has room for the largest request and its answer.
        "shared_mib": math.ceil((shared_memory + 2 * MOST_REQUEST_BYTES * processes) / 2**20),
        "memory_mib": math.ceil((shared_memory + on_disk + processes * _PYTHON_PROCESS_BYTES) / 2**20),
        "cores": max(manifest.settings.instances * (manifest.settings.threads or 2) for manifest in newest),
        "gpus": max(indices, default=-1) + 1,
        # As NVIDIA's GPU Feature Discovery labels a node.
        "gpu_product": gpu and re.sub(r"[^A-Za-z0-9_.-]", "", gpu.rpartition(" (")[0].replace(" ", "-")),
    }


def _write_client(repository: Path, manifest: Manifest, client: Path, example: Path) -> None:
    interface = manifest.interface
    inputs, outputs = (client_tensors(fields, interface) for fields in (interface.inputs, interface.outputs))
    values = {"manifest": manifest, "inputs": inputs, "outputs": outputs, "example_file": example.name}
    client.write_text(render("deploy/client.py.j2", sign=_SIGN, **values), encoding="utf-8")
    request = read_calls(repository / manifest.folder / CALLS_FILE)[0].request
    names = np.array([tensor.identifier for tensor in inputs if tensor.name in request])
    np.savez_compressed(example, *example_arrays(request, inputs, interface).values(), names=names)


def _copy_models(repository: Path, models: Sequence[str], target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        for model in models:
            shutil.copytree(repository / model, Path(scratch, "new", model))
        Path(scratch, "new", _COPY_SIGN).touch()
        if target.exists():
            target.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(target)


def _python_warnings(repository: Path, versions: Sequence[Manifest]) -> list[str]:
    release = find_release(max(version.triton_release for version in versions))
    needed = {read_json(repository / v.python_folders[0] / SERVING_FILE, Serving).python for v in versions}
    return [
        f"The saved model holds code compiled by Python {python}, and Triton {release.name} has Python "
        f"{release.python}, which will refuse it. Build with that Python, or inside the image."
        for python in sorted(filter(None, needed - {release.python}))
    ]
