"""Renders the deployment files, and puts a copy of the model beside them."""

import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import BadInputError
from ..records.manifest import CALLS_FILE, Manifest
from ..records.releases import find_release
from ..records.stored_calls import read_calls
from ..runtime.specs import SERVING_FILE, Serving
from ..runtime.values.device_names import gpu_index
from ..runtime.values.storage import read_json
from ..templating import render
from .client import client_tensors, example_arrays

TEXT_FILES = ("Dockerfile", "requirements.txt", "compose.yaml", "kubernetes.yaml", "kserve.yaml", "client.py")
_SIGN = "# Written by aitune-triton package, which replaces it."
_EXAMPLE_FILE = "example_request.npz"
_MODELS_FOLDER = "model_repository"
_COPY_SIGN = "copied-by-aitune-triton"
_PYTHON_PROCESS_BYTES = 1 << 30


def require_replaceable(out: Path, repository: Path) -> None:
    def is_ours(path: Path) -> bool:
        if path.name == _MODELS_FOLDER:
            return path.resolve() == repository or (path / _COPY_SIGN).exists()
        if path.name == _EXAMPLE_FILE:
            return zipfile.is_zipfile(path) and (out / "client.py").exists()
        return path.is_file() and path.read_bytes().startswith(_SIGN.encode())

    for path in (out / name for name in (*TEXT_FILES, _EXAMPLE_FILE, _MODELS_FOLDER)):
        if path.exists() and not is_ours(path):
            raise BadInputError(f"{path} was not written by `package`, and would be lost. Choose another --out.")


def write_deployment(out: Path, repository: Path, versions: Sequence[Manifest], pins: Mapping[str, str]) -> list[str]:
    """Returns warnings."""
    manifest = versions[-1]
    interface, models = manifest.interface, sorted({model for version in versions for model in version.models})
    inputs = client_tensors(interface.inputs, interface)
    gpu = next((built_with["gpu"] for built_with in manifest.plans.values()), None)
    shared_memory = sum(version.shared_memory_bytes for version in versions)
    on_disk = sum(path.stat().st_size for model in models for path in (repository / model).rglob("*"))
    processes = sum(len(version.python_folders) * version.settings.instances for version in versions)
    values = {
        "sign": _SIGN,
        "manifest": manifest,
        "resource": re.sub(r"^(?=\d|$)", "model-", re.sub(r"[^a-z0-9]+", "-", manifest.name.lower()).strip("-"))[
            :40
        ].rstrip("-"),
        "pins": pins,
        "shared_mib": math.ceil(shared_memory / 2**20),
        "memory_mib": math.ceil((shared_memory + on_disk + processes * _PYTHON_PROCESS_BYTES) / 2**20),
        "cores": manifest.settings.instances * (manifest.settings.threads or 2),
        "gpus": 0 if (index := gpu_index(manifest.device)) is None else index + 1,
        # As NVIDIA's GPU Feature Discovery labels a node.
        "gpu_product": gpu and re.sub(r"[^A-Za-z0-9_.-]", "", gpu.rpartition(" (")[0].replace(" ", "-")),
        "inputs": inputs,
        "outputs": client_tensors(interface.outputs, interface),
        "example_file": _EXAMPLE_FILE,
    }
    out.mkdir(parents=True, exist_ok=True)
    for name in TEXT_FILES:
        (out / name).write_text(render(f"deploy/{name}.j2", **values), encoding="utf-8")
    request = read_calls(repository / manifest.folder / CALLS_FILE)[0].request
    np.savez_compressed(
        out / _EXAMPLE_FILE,
        *example_arrays(request, inputs, interface).values(),
        names=np.array([t.identifier for t in inputs if t.name in request]),
    )
    if (out / _MODELS_FOLDER).resolve() != repository:
        _copy_models(repository, models, out / _MODELS_FOLDER)
    return _python_warnings(repository, versions)


def _copy_models(repository: Path, models: Sequence[str], target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        for model in models:
            shutil.copytree(repository / model, Path(scratch, "new", model))
        Path(scratch, "new", _COPY_SIGN).touch()
        if target.exists():
            target.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(target)


def _python_warnings(repository: Path, versions: Sequence[Manifest]) -> list[str]:
    release = find_release(versions[-1].triton_release)
    needed = {read_json(repository / v.python_folders[0] / SERVING_FILE, Serving).python for v in versions}
    return [
        f"The saved model holds code compiled by Python {python}, and Triton {release.name} has Python "
        f"{release.python}, which will refuse it. Build with that Python, or inside the image."
        for python in sorted(filter(None, needed - {release.python}))
    ]
