"""What this machine can do, and how to get the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import MissingError
from ..machine import cache_folder, hardware, library_versions
from ..options import Programs
from ..tuner.candidates import load_backend
from ..validate import wheels
from ..validate.programs import installed_program, python_library


@dataclass(frozen=True)
class Finding:
    subject: str
    is_present: bool
    detail: str
    is_required: bool = False


def examine(programs: Programs) -> Iterator[Finding]:
    facts = hardware()
    yield Finding("libraries", True, ", ".join(f"{name} {version}" for name, version in library_versions().items()))
    yield Finding("CPU", True, f"{facts['cpu']}, {facts['cores']} cores")
    yield Finding(
        "GPU", "gpu" in facts, facts.get("gpu", "PyTorch sees none; it needs an NVIDIA driver and its CUDA build")
    )
    device = "cuda:0" if "gpu" in facts else "cpu"
    for backend in ("onnxruntime", "tensorrt"):
        reason = load_backend(backend).why_unavailable(device)
        yield Finding(backend, reason is None, reason or f"can tune on {device}")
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
                python_library()
                state = "fetched" if wheel.folder.is_dir() else "pip fetches it on first use"
                yield Finding(name, True, f"from NVIDIA's wheel {wheel.requirement} ({state})")
        except MissingError as error:
            yield Finding(name, False, str(error), is_required=True)
    yield Finding("cache", True, str(cache_folder()))
