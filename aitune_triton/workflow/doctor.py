"""Finds what this machine can do, and says how to get the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..backends.base import versions_with
from ..backends.table import BACKENDS
from ..errors import MissingError
from ..host.files import cache_folder
from ..host.machine import hardware
from ..records.options import Programs
from ..records.releases import NEWEST_RELEASE, find_release
from ..server import wheels
from ..server.backend_python import describe_backend_python
from ..server.programs import installed_program


@dataclass(frozen=True)
class Finding:
    """One thing that this machine has or lacks."""

    subject: str
    is_present: bool
    detail: str
    is_required: bool = False


def examine(programs: Programs) -> Iterator[Finding]:
    """Yields findings on the libraries, the hardware, each backend, Triton's programs and the cache's folder."""
    facts = hardware()
    yield Finding(
        "libraries", True, ", ".join(f"{name} {version}" for name, version in versions_with(BACKENDS).items())
    )
    yield Finding("CPU", True, f"{facts['cpu']}, {facts['cores']} cores")
    yield Finding(
        "GPU", "gpu" in facts, facts.get("gpu", "PyTorch sees none; it needs an NVIDIA driver and its CUDA build")
    )
    device = "cuda:0" if "gpu" in facts else "cpu"
    for backend in BACKENDS:
        reason = backend.why_unavailable(device)
        yield Finding(backend.name, reason is None, reason or f"can tune on {device}")
        for advice in backend.early_advice(device, find_release(NEWEST_RELEASE)):
            yield Finding(backend.name, False, advice)
    for name, given, wheel in (
        ("tritonserver", programs.tritonserver, wheels.SERVER),
        ("perf_analyzer", programs.perf_analyzer, wheels.PERF_ANALYZER),
    ):
        try:
            if found := installed_program(name, given):
                yield Finding(name, True, str(found))
            elif reason := wheels.why_unsupported():
                yield Finding(name, False, f"{reason}; use NVIDIA's Triton image", is_required=True)
            else:
                state = "fetched" if wheel.folder.is_dir() else "pip fetches it on first use"
                yield Finding(name, True, f"from NVIDIA's wheel {wheel.requirement} ({state})")
                if wheel is wheels.SERVER:
                    yield Finding("its Python", True, describe_backend_python())
        except MissingError as error:
            yield Finding(name, False, str(error), is_required=True)
    yield Finding("cache", True, str(cache_folder()))
