"""TensorRT 10.12 and later."""

import importlib
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping

from ...host.devices import gpu_name
from ...records.releases import Release
from ..base import Backend, Compiled, Job, SourceFormat
from .rules import TensorRTRules

_OLDEST = (10, 12)
_IMAGE_VERSION = "TRT_VERSION"
_INSTALL = "pip install 'aitune-triton[tensorrt]'"


class TensorRT(Backend):
    """Compiles ONNX to a strongly typed plan, which loads only with the same version on the same kind of GPU."""

    name = "tensorrt"
    title = "TensorRT"
    source = SourceFormat.ONNX
    file_name = "model.plan"
    runner = f"{__name__}.runner:TensorRTRunner"
    runs_in_glue = True
    gains_from_ensemble = True
    has_size_profiles = True
    distributions = ("tensorrt",)
    rules = TensorRTRules()

    def compile(self, job: Job) -> Compiled:
        from .compiler import compile_and_try

        return compile_and_try(job)

    def why_unavailable(self, device: str) -> str | None:
        if device == "cpu":
            return f"it needs an NVIDIA GPU and a CUDA build of PyTorch, with {_INSTALL}"
        if (version := _installed_version()) is None:
            return f"it is not installed ({_INSTALL})"
        if tuple(map(int, version.split(".")[:2])) < _OLDEST:
            return f"version {version} is older than 10.12 ({_INSTALL})"
        if _numbers(served := os.environ.get(_IMAGE_VERSION) or version) != _numbers(version):
            wanted = ".".join(_numbers(served))
            return f"this image's {served} will not load the plans of {version} (install tensorrt=={wanted})"
        return None

    def early_advice(self, device: str, release: Release) -> Iterator[str]:
        if (version := _installed_version()) and int(version.partition(".")[0]) != release.tensorrt_major:
            yield (
                f"TensorRT is {version} here, and Triton {release.name} has a TensorRT {release.tensorrt_major}, which "
                "will not load its plans. Build inside the image that will serve them, or change --triton-release."
            )

    def release_notes(self, built_with: Mapping[str, str], release: Release) -> Iterator[str]:
        yield (
            f"The plans need TensorRT {built_with[self.name]} exactly, and Triton {release.name} has a TensorRT "
            f"{release.tensorrt_major}. Build inside the image that will serve them."
        )

    def host_problems(self, model: str, built_with: Mapping[str, str], device: str, is_native: bool) -> Iterator[str]:
        version = os.environ.get(_IMAGE_VERSION) if is_native else _installed_version() or "none"
        return plan_mismatches(model, built_with, version, gpu_name(device))


def plan_mismatches(model: str, built_with: Mapping[str, str], version: str | None, gpu: str | None) -> Iterator[str]:
    """Says why a plan will not load here. `version` is None where the server's is not known."""
    if gpu is None or _capability(gpu) != _capability(built_with["gpu"]):
        yield f"The plan of {model} was built for {built_with['gpu']}, but this machine has {gpu or 'no GPU'}."
    if version is not None and _numbers(version) != _numbers(built_with["tensorrt"]):
        yield f"The plan of {model} needs TensorRT {built_with['tensorrt']}, but this server has {version}."


def _numbers(version: str) -> list[str]:
    """Returns the four numbers of a version, without any suffix."""
    return re.findall(r"\d+", version)[:4]


def _capability(gpu: str) -> str:
    """Returns the part of a GPU's description that holds its compute capability."""
    return gpu.rpartition("(")[2]


def _installed_version() -> str | None:
    return str(importlib.import_module("tensorrt").__version__) if importlib.util.find_spec("tensorrt") else None
