"""Renders the deployment files, and puts a copy of the model beside them."""

import json
import math
import re
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from .. import gateway
from ..errors import BadInputError
from ..records.manifest import CALLS_FILE, COPY_SIGN, Manifest
from ..records.options import PackageOptions
from ..records.releases import find_release
from ..records.stored_calls import read_calls
from ..runtime.values.streams import joined, responses_in
from ..server import upkeep
from ..server.drain_plan import drain_plan
from ..server.upkeep.draining import PATIENCE_SECONDS
from ..templating import render
from .client import client_tensors, example_arrays
from .image_fit import image_warnings, python_to_install, tensorrt_versions
from .models import copy_models, shipped_samples, unneeded_paths
from .requirements import Requirements, has_gateway
from .resources import resources_for

_TEXT_FILES = ("Dockerfile", "requirements.txt", "compose.yaml", "kubernetes.yaml", "kserve.yaml")
_SIGN = "# Written by aitune-triton package, which replaces it."
_MODELS_FOLDER, _UPKEEP_FOLDER, _GATEWAY_FOLDER = "model_repository", "upkeep", "gateway"
_IGNORE_FILE = ".dockerignore"
_LINGER_SECONDS = 5


@dataclass(frozen=True)
class Deployment:
    """What the user has to be told of the files."""

    clients: list[Path]
    warnings: list[str]
    samples: list[str]
    """The user's data that the image holds."""


def _client_files(out: Path, manifests: Sequence[Manifest]) -> list[tuple[Manifest, Path, Path]]:
    """Lists the newest version of each entry, with the paths of its client and of that client's example."""
    newest = {manifest.name: manifest for manifest in manifests}
    endings = {name: f"_{name}" if len(newest) > 1 else "" for name in newest}
    return [(newest[name], out / f"client{end}.py", out / f"example_request{end}.npz") for name, end in endings.items()]


def require_replaceable(out: Path, repository: Path, manifests: Sequence[Manifest]) -> None:
    """Raises if writing into `out` would replace a file that `package` did not write."""
    clients = {example: client for _, client, example in _client_files(out, manifests)}

    def is_ours(path: Path) -> bool:
        if path.name in (_MODELS_FOLDER, _UPKEEP_FOLDER, _GATEWAY_FOLDER):
            return (path.name == _MODELS_FOLDER and path.resolve() == repository) or (path / COPY_SIGN).exists()
        if path in clients:
            return zipfile.is_zipfile(path) and clients[path].exists()
        return path.is_file() and path.read_bytes().startswith(_SIGN.encode())

    names = [*_TEXT_FILES, _MODELS_FOLDER, _UPKEEP_FOLDER]
    if has_gateway(manifests):
        names.append(_GATEWAY_FOLDER)
    if (out / _MODELS_FOLDER).resolve() == repository:
        names.append(_IGNORE_FILE)
    for path in (*(out / name for name in names), *clients, *clients.values()):
        if path.exists() and not is_ours(path):
            raise BadInputError(f"{path} was not written by `package`, and would be lost. Choose another --out.")


def write_deployment(
    repository: Path, manifests: Sequence[Manifest], requirements: Requirements, options: PackageOptions
) -> Deployment:
    """Writes the deployment files, the clients and a copy of the served models into the output folder."""
    out = options.out
    clients = _client_files(out, manifests)
    newest = [manifest for manifest, _, _ in clients]
    leading = max(newest, key=lambda manifest: manifest.triton_release)
    release = find_release(leading.triton_release)
    name = _resource_name("-".join(manifest.name for manifest in newest))
    resources, plan = resources_for(repository, manifests, requirements.worker_bytes), drain_plan(repository, manifests)
    values = {
        "sign": _SIGN,
        "pins": requirements.pins,
        "torch_build": requirements.torch_build,
        "python": python_to_install(repository, manifests, release),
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
        "has_sequences": any(manifest.interface.has_sequences for manifest in manifests),
        "api_port": gateway.DEFAULT_PORT if has_gateway(manifests) else None,
        "gateway_variable": upkeep.GATEWAY_VARIABLE,
        "key_variable": gateway.API_KEY_VARIABLE,
    }
    out.mkdir(parents=True, exist_ok=True)
    for file in _TEXT_FILES:
        (out / file).write_text(render(f"deploy/{file}.j2", **values), encoding="utf-8")
    for manifest, client, example in clients:
        _write_client(repository, manifest, client, example)
    _copy_package(upkeep, out / _UPKEEP_FOLDER)
    (out / _UPKEEP_FOLDER / upkeep.PLAN_FILE).write_text(json.dumps(asdict(plan)))
    if has_gateway(manifests):
        _copy_package(gateway, out / _GATEWAY_FOLDER)
    unneeded = unneeded_paths(repository, manifests)
    if (out / _MODELS_FOLDER).resolve() == repository:
        _write_ignore_file(out / _IGNORE_FILE, [_MODELS_FOLDER / path.relative_to(repository) for path in unneeded])
    else:
        copy_models(repository, unneeded, out / _MODELS_FOLDER)
    warnings = [*requirements.warnings, *image_warnings(repository, manifests, release)]
    return Deployment([client for _, client, _ in clients], warnings, list(shipped_samples(repository, manifests)))


def _resource_name(name: str) -> str:
    """Turns a name into one that Kubernetes allows."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return (plain if plain[:1].isalpha() else f"model-{plain}")[:40].rstrip("-")


def _write_client(repository: Path, manifest: Manifest, client: Path, example: Path) -> None:
    interface = manifest.interface
    inputs, outputs = (client_tensors(fields, interface) for fields in (interface.inputs, interface.outputs))
    values = {"manifest": manifest, "inputs": inputs, "outputs": outputs, "example_file": example.name}
    client.write_text(render("deploy/client.py.j2", sign=_SIGN, **values), encoding="utf-8")
    requests = responses_in(read_calls(repository / manifest.folder / CALLS_FILE)[0].request, interface.has_sequences)
    examples = [example_arrays(request, inputs, interface) for request in requests]
    arrays = joined(examples) if interface.has_sequences else examples[0]
    np.savez_compressed(example, *arrays.values(), names=np.array(list(arrays)))


def _write_ignore_file(file: Path, paths: Sequence[Path]) -> None:
    """Keeps files out of an image that is built from the repository itself. Each line is a pattern."""
    patterns = sorted(re.sub(r"[^\w./-]", "?", str(path)) for path in paths)
    file.write_text("\n".join([_SIGN, *patterns, ""]), encoding="utf-8")


def _copy_package(package: ModuleType, target: Path) -> None:
    if target.exists():
        shutil.rmtree(target)
    assert package.__file__ is not None
    shutil.copytree(Path(package.__file__).parent, target, ignore=shutil.ignore_patterns("__pycache__"))
    (target / COPY_SIGN).touch()
