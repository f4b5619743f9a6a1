"""The list of checks, and what each needs. It imports only what every machine has."""

import importlib.util
import pkgutil
from dataclasses import dataclass

from aitune_triton.backends.base import versions_with
from aitune_triton.backends.table import BACKENDS
from aitune_triton.host.devices import gpu_count
from aitune_triton.host.libraries import library_versions
from aitune_triton.host.machine import hardware
from aitune_triton.runtime.values.device_names import gpu_index

TRITON, SECOND_GPU = "Triton", "a second GPU"


@dataclass(frozen=True)
class Check:
    """A function of this package, as `module:name`. It is given `arguments`, the device and an empty folder."""

    function: str
    arguments: tuple = ()
    needs: tuple[str, ...] = ()
    """Backends, Python packages, `TRITON` or `SECOND_GPU`."""
    seconds: float = 180

    def run(self, device, folder):
        pkgutil.resolve_name(f"{__package__}.{self.function}")(*self.arguments, device, folder)

    def why_skipped(self, device):
        if device != "cpu" and gpu_count() <= (gpu_index(device) or 0):
            return f"PyTorch does not see {device}"
        return next(filter(None, (_why_lacking(need, device) for need in self.needs)), None)


def _why_lacking(need, device):
    for backend in BACKENDS:
        if backend.name == need:
            reason = backend.why_unavailable(device)
            return reason and f"{backend.title}: {reason}"
    if need == SECOND_GPU:
        return None if gpu_count() > 1 else "there is no second GPU"
    if need == TRITON:
        return _why_lacking("tritonclient", device) or _why_no_server()
    return None if importlib.util.find_spec(need) else f"{need} is not installed"


def _why_no_server():
    """Fetches nothing, as the machine may have no network."""
    from aitune_triton.server import wheels
    from aitune_triton.server.programs import installed_program

    if installed_program("tritonserver", None) or wheels.SERVER.folder.is_dir():
        return None
    return "there is no Triton; any build fetches one"


def describe_machine(device):
    import torch

    versions = versions_with(BACKENDS) | library_versions(["transformers", "triton", "tritonclient"])
    lines = [", ".join(f"{name} {version}" for name, version in versions.items())]
    lines += [f"{name}: {value}" for name, value in hardware().items()]
    lines.append(f"PyTorch is built for CUDA {torch.version.cuda}" if torch.version.cuda else "PyTorch has no CUDA")
    lines += [f"{backend.title}: {backend.why_unavailable(device) or 'can run'}" for backend in BACKENDS]
    return "\n".join(lines)


def _served(layout, *backends, function="served:tokens", needs=()):
    flags = (f"--layout={layout}", *(f"--backend={backend}" for backend in backends))
    return Check(function, (flags,), (TRITON, *backends, *needs))


# The longest of those that every GPU can run come first, as the time may run out.
CHECKS = {
    "inductor batches concurrent generation": Check(
        "generation:concurrent", ("inductor", "bfloat16"), ("inductor", "transformers"), 540
    ),
    "inductor tunes a llama in bf16": Check(
        "generation:tuned", ("inductor", "bfloat16"), ("inductor", "transformers"), 420
    ),
    "inductor tunes a bert": Check("encoders:bert", ("inductor",), ("inductor", "transformers"), 300),
    "inspection and recording": Check("encoders:inspection_and_recording", seconds=60),
    "a bad index reaches no kernel": Check("encoders:bad_index", seconds=60),
    **{
        name: check
        for backend in ("onnxruntime", "tensorrt")
        for name, check in {
            f"{backend} tunes a bert": Check("encoders:bert", (backend,), (backend, "transformers")),
            f"{backend} tunes a cnn, also in fp16": Check("encoders:cnn", (backend, ["fp32", "fp16"]), (backend,)),
            f"{backend} batches concurrent generation": Check(
                "generation:concurrent", (backend, "float32"), (backend, "transformers"), 300
            ),
            f"{backend} served in an ensemble": _served("ensemble", backend),
            f"{backend} served behind a glue": _served("glue", backend),
        }.items()
    },
    "a stream is served": _served("glue", "torch", "onnxruntime", function="served:stream", needs=["transformers"]),
    "inductor served behind a glue": _served("glue", "inductor"),
    "pytorch served": _served("glue", "torch"),
    "tensorrt in tf32": Check("encoders:cnn", ("tensorrt", ["tf32"]), ("tensorrt",)),
    "tensorrt in bf16": Check("encoders:cnn", ("tensorrt", ["bf16"]), ("tensorrt", "modelopt")),
    "the second gpu": _served("glue", "torch", "onnxruntime", function="served:on_the_second_gpu", needs=[SECOND_GPU]),
}
