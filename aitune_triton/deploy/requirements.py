"""Pins the distributions that a repository's Python models really import."""

import importlib.metadata
import json
import pickle
import re
import resource
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import MissingError
from ..host.libraries import distributions_of
from ..records.manifest import CALLS_FILE, Manifest
from ..records.stored_calls import read_calls

# For a model without workers: the Python backend in NVIDIA's images is built for NumPy 1.x.
_NUMPY = "1.26.4"
_TRIED_SAMPLES = 4
_PUBLISHED_BUILD = re.compile(r"cpu|cu\d+")
_PYTORCHS_OWN = ("torch", "torchaudio", "torchvision")
# With what tritonclient's `grpc` extra would bring.
_GATEWAY_DISTRIBUTIONS = (
    "grpcio",
    "httptools",
    "numpy",
    "orjson",
    "packaging",
    "protobuf",
    "python-multipart",
    "starlette",
    "swagger_ui_bundle",
    "tritonclient",
    "uvicorn",
    "uvloop",
)


@dataclass(frozen=True)
class Requirements:
    """What the Python models took to answer their samples."""

    pins: dict[str, str]
    warnings: list[str]
    worker_bytes: int
    torch_build: str | None = None
    """The build to take from PyTorch's own index, such as `cpu` or `cu128`."""


def has_gateway(manifests: Sequence[Manifest]) -> bool:
    """Tells whether an entry declares an `api`, so that the image runs the gateway."""
    return any(manifest.interface.api for manifest in manifests)


def find_requirements(repository: Path, manifests: Sequence[Manifest], has_extra_index: bool) -> Requirements:
    """Runs the Python models, and pins what they import at the versions of the newest build."""
    versions = {
        name: manifest.libraries.get(name, version)
        for manifest in manifests
        for name, version in distributions_of(_imported_packages(repository, manifest)).items()
    }
    if has_gateway(manifests):
        needs_audio = any(manifest.interface.api == "transcriptions" for manifest in manifests)
        names = [*_GATEWAY_DISTRIBUTIONS, "av"] if needs_audio else _GATEWAY_DISTRIBUTIONS
        versions = {name: importlib.metadata.version(name) for name in names} | versions
    if not all(manifest.has_workers for manifest in manifests):
        versions["numpy"] = _NUMPY
    pins, warnings = installable(versions, any(manifest.device != "cpu" for manifest in manifests), has_extra_index)
    worker_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
    return Requirements(pins, warnings, worker_bytes, None if has_extra_index else torch_build(versions))


def torch_build(versions: Mapping[str, str]) -> str | None:
    """Returns which of PyTorch's published builds is installed, such as `cu128`, or None for any other."""
    build = versions.get("torch", "").partition("+")[2]
    return build if _PUBLISHED_BUILD.fullmatch(build) else None


def installable(versions: Mapping[str, str], on_gpu: bool, has_extra_index: bool) -> tuple[dict[str, str], list[str]]:
    """Returns the pins, and a warning for each that the image cannot install."""
    left_out = {"aitune-triton"}  # The model carries its own copy of what it needs.
    if {"onnxruntime", "onnxruntime-gpu"} <= versions.keys():  # They overwrite each other's files.
        left_out.add("onnxruntime" if on_gpu else "onnxruntime-gpu")
    pins, warnings = {name: versions[name] for name in sorted(versions.keys() - left_out, key=str.lower)}, []
    for name, version in pins.items():
        public, _, build = version.partition("+")
        if not build or has_extra_index:
            continue
        if name in _PYTORCHS_OWN and build == torch_build(versions):
            pins[name] = public  # The Dockerfile asks for the build.
        else:
            warnings.append(
                f"pip's own index has no {name} {version}, so the image will not build. "
                "Give --extra-index-url the index that it came from."
            )
    return pins, warnings


def _imported_packages(repository: Path, manifest: Manifest) -> list[str]:
    """Answers a few samples in a new process, and returns the top-level packages that it imported."""
    requests = [call.request for call in read_calls(repository / manifest.folder / CALLS_FILE) if call.is_sample]
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-B", "-m", "aitune_triton.runtime.list_imports"],
        cwd=repository / manifest.python_folders[0],
        input=pickle.dumps(requests[:_TRIED_SAMPLES]),
        capture_output=True,
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MissingError(f"{manifest.name} does not run here ({last_words}). Run `package` where it was built.")
    packages: list[str] = json.loads(done.stdout)
    return packages
