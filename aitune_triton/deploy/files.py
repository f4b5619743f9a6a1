"""Renders the deployment files, and puts a copy of the model beside them."""

import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import BadInputError
from ..records.manifest import CALLS_FILE, Manifest
from ..records.options import PackageOptions
from ..records.releases import find_release
from ..records.stored_calls import read_calls
from ..server import upkeep
from ..server.drain_plan import drain_plan
from ..server.upkeep.draining import PATIENCE_SECONDS, DrainPlan
from ..templating import render
from .client import client_tensors, example_arrays
from .image_fit import image_warnings, tensorrt_versions
from .requirements import Requirements
from .resources import resources_for

_TEXT_FILES = ("Dockerfile", "requirements.txt", "compose.yaml", "kubernetes.yaml", "kserve.yaml")
_SIGN = "# Written by aitune-triton package, which replaces it."
_MODELS_FOLDER, _UPKEEP_FOLDER = "model_repository", "upkeep"
_COPY_SIGN = "copied-by-aitune-triton"
_LINGER_SECONDS = 5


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
        if path.name in (_MODELS_FOLDER, _UPKEEP_FOLDER):
            return (path.name == _MODELS_FOLDER and path.resolve() == repository) or (path / _COPY_SIGN).exists()
        if path in clients:
            return zipfile.is_zipfile(path) and clients[path].exists()
        return path.is_file() and path.read_bytes().startswith(_SIGN.encode())

    for path in (*(out / name for name in (*_TEXT_FILES, _MODELS_FOLDER, _UPKEEP_FOLDER)), *clients, *clients.values()):
        if path.exists() and not is_ours(path):
            raise BadInputError(f"{path} was not written by `package`, and would be lost. Choose another --out.")


def write_deployment(
    repository: Path, manifests: Sequence[Manifest], requirements: Requirements, options: PackageOptions
) -> Deployment:
    out, models = options.out, sorted({model for manifest in manifests for model in manifest.models})
    clients = _client_files(out, manifests)
    newest = [manifest for manifest, _, _ in clients]
    leading = max(newest, key=lambda manifest: manifest.triton_release)
    name = _resource_name("-".join(manifest.name for manifest in newest))
    resources, plan = resources_for(repository, manifests, requirements.worker_bytes), drain_plan(repository, manifests)
    values = {
        "sign": _SIGN,
        "pins": requirements.pins,
        "extra_index_url": options.extra_index_url,
        "release": leading.triton_release,
        "tensorrt_versions": tensorrt_versions(manifests),
        "name": name,
        "image": options.image or f"{name}-triton:{leading.version}",
        "namespace": options.namespace,
        # Compose and Kubernetes both expand a single `$`.
        "environment": {key: value.replace("$", "$$") for key, value in options.environment.items()},
        "linger": {upkeep.LINGER_VARIABLE: str(_LINGER_SECONDS)},
        "grace_seconds": _LINGER_SECONDS + math.ceil(plan.seconds) + 2 * PATIENCE_SECONDS,
        "has_workers": all(manifest.has_workers for manifest in manifests),
        "resources": resources,
    }
    out.mkdir(parents=True, exist_ok=True)
    for file in _TEXT_FILES:
        (out / file).write_text(render(f"deploy/{file}.j2", **values), encoding="utf-8")
    for manifest, client, example in clients:
        _write_client(repository, manifest, client, example)
    _copy_upkeep(plan, out / _UPKEEP_FOLDER)
    if (out / _MODELS_FOLDER).resolve() != repository:
        _copy_models(repository, models, out / _MODELS_FOLDER)
    warnings = [*requirements.warnings, *image_warnings(repository, manifests, find_release(leading.triton_release))]
    return Deployment([client for _, client, _ in clients], warnings)


def _resource_name(name: str) -> str:
    """As Kubernetes allows."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return (plain if plain[:1].isalpha() else f"model-{plain}")[:40].rstrip("-")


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


def _copy_upkeep(plan: DrainPlan, target: Path) -> None:
    if target.exists():
        shutil.rmtree(target)
    target.mkdir()
    (target / _COPY_SIGN).touch()
    for source in Path(upkeep.__file__).parent.glob("*.py"):
        shutil.copyfile(source, target / source.name)
    (target / upkeep.PLAN_FILE).write_text(plan.as_json())
