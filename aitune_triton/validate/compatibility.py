"""Explains why a repository will not load here, before Triton fails on it."""

import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import CheckFailedError, MissingError
from ..machine import file_digest, gpu_name
from ..results.manifest import Manifest
from .programs import installed_program

_MOST_SHOWN = 10


def require_matching_plans(manifest: Manifest, tritonserver: Path | None) -> None:
    if manifest.plans:
        is_native = installed_program("tritonserver", tritonserver) is not None
        version = os.environ.get("TRT_VERSION") if is_native else _python_tensorrt()
        if problem := next(plan_mismatches(manifest, version, gpu_name()), None):
            raise MissingError(f"{problem} Build again where it will be served, inside the same Triton image.")


def plan_mismatches(manifest: Manifest, tensorrt: str | None, gpu: str | None) -> Iterator[str]:
    """`tensorrt` is None where the server's version is not known."""
    for model, built_with in manifest.plans.items():
        if gpu is None or _capability(gpu) != _capability(built_with["gpu"]):
            yield f"The plan of {model} was built for {built_with['gpu']}, but this machine has {gpu or 'no GPU'}."
        if tensorrt is not None and tensorrt.split(".")[:4] != built_with["tensorrt"].split(".")[:4]:
            yield f"The plan of {model} needs TensorRT {built_with['tensorrt']}, but this server has {tensorrt}."


def require_unchanged(repository: Path, manifests: Sequence[Manifest], but_for_configs: bool = False) -> None:
    digests: dict[str, set[str]] = {}
    for manifest in manifests:  # Versions share the entry's config, which the last build wrote.
        for name, digest in manifest.checksums.items():
            digests.setdefault(name, set()).add(digest)
    damage = []
    for name, known in digests.items():
        if not (repository / name).is_file():
            damage.append(f"{name} is missing")
        elif file_digest(repository / name) not in known and not (but_for_configs and name.endswith("/config.pbtxt")):
            damage.append(f"{name} has changed since the build")
    if damage:
        raise CheckFailedError("\n  ".join(["The repository is not as it was built:", *damage[:_MOST_SHOWN]]))


def _capability(gpu: str) -> str:
    return gpu.rpartition("(")[2]


def _python_tensorrt() -> str:
    try:
        return str(importlib.import_module("tensorrt").__version__)
    except ImportError:
        return "none"
