"""Which backends and precisions compete on this machine."""

import importlib
from dataclasses import dataclass

import torch

from ..errors import MissingError
from ..options import PRECISIONS, TuneOptions
from ..releases import Release, find_release
from . import fusion
from .backend import FUSED, Backend


@dataclass(frozen=True)
class Candidate:
    backend: str
    precision: str
    conversion: str | None = None
    """A lower precision, or FUSED. None: the graph as it was exported."""

    @property
    def name(self) -> str:
        return f"{self.backend} {self.conversion or self.precision}"

    @property
    def mixes_rows(self) -> bool:
        """Dynamic quantisation takes its scale from the whole batch."""
        return self.conversion == "int8 dynamic"


@dataclass(frozen=True)
class Target:
    """Where the graphs will run."""

    device: str
    release: Release
    backends: tuple[str, ...]
    precisions: tuple[str, ...]
    races_pytorch: bool
    notes: tuple[str, ...]

    def candidates(self, own_precision: str) -> list[Candidate]:
        """The more exact first: a later one has to be clearly faster."""
        found = [Candidate(backend, own_precision) for backend in self.backends]
        if own_precision == "fp32" and "onnxruntime" in self.backends and self.release.name >= fusion.OLDEST_RELEASE:
            found.append(Candidate("onnxruntime", own_precision, FUSED))
        for precision in self.precisions if own_precision == "fp32" else ():
            found += [Candidate(backend, precision, precision) for backend in self.backends]
            if precision == "int8" and self.device == "cpu":
                found += [Candidate(backend, precision, "int8 dynamic") for backend in self.backends]
        return found


def load_backend(name: str) -> Backend:
    backend: Backend = importlib.import_module(f".{name}_backend", __package__)
    return backend


def choose_target(options: TuneOptions) -> Target:
    device = _choose_device(options.device)
    backends, notes = [], []
    for name, title in (("tensorrt", "TensorRT"), ("onnxruntime", "ONNX Runtime")):
        if options.backends and name not in options.backends:
            continue
        if not (reason := load_backend(name).why_unavailable(device)):
            backends.append(name)
        elif options.backends:
            raise MissingError(f"{title} cannot run on device {device}: {reason}.")
        else:
            notes.append(f"{title} was not tried: {reason}.")
    if not backends and not options.backends:
        raise MissingError(" ".join([*notes, "Install one of them, or use --device cpu."]))
    asked = options.precisions or (() if device == "cpu" else ("fp16",))
    precisions = tuple(precision for precision in PRECISIONS[1:] if precision in asked)
    races_pytorch = not options.backends or "torch" in options.backends
    return Target(
        device, find_release(options.triton_release), tuple(backends), precisions, races_pytorch, tuple(notes)
    )


def _choose_device(asked: str) -> str:
    count = torch.cuda.device_count()
    if asked == "cpu" or (asked == "auto" and not count):
        return "cpu"
    index = int(asked.partition(":")[2] or 0)
    if index >= count:
        advice = "Install an NVIDIA driver and a CUDA build of PyTorch" if not count else "Choose a lower number"
        raise MissingError(f"--device {asked} needs a GPU, and PyTorch sees {count}. {advice}, or use --device cpu.")
    return f"cuda:{index}"
