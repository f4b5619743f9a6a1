"""A saved `torch.export` program to an AOTInductor package."""

import json
import os
import platform
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...errors import AttemptFailedError
from ...host.machine import usable_cores
from ...runtime.graphs.hardware import compute_capability, cpu_flags, torch_version
from ...runtime.graphs.lent_weights import save_weight
from ...runtime.specs import Needs, Port
from ...runtime.values.dtypes import dtype_name
from ..base import READS_LENT_WEIGHTS, Compiled, Job
from . import Inductor, torch_compat
from .rules import UNKNOWN_DTYPES
from .runner import PORTS_KEY, WEIGHTS_LIST, PackageRunner

_SETTINGS = {
    # Its patterns replace written-out attention by a kernel that differs on a fully masked row.
    "pattern_matcher": False,
    # Freezing packs weights in a layout that only this CPU reads.
    "freezing": False,
    "emulate_precision_casts": True,
    "cpp.dynamic_threads": True,
    # Each of these two costs more than it saves in a process that compiles once.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    # The wrapper only calls kernels, and optimising it is a third of a small graph's compilation.
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
_MAX_COMPILE_THREADS = 16
_AVX2 = ("avx2", "f16c", "fma")
_INSTRUCTION_SETS = ("amx", "asimd", "avx", "bf16", "bmi", "f16c", "fma", "i8mm", "sha", "sse", "ssse", "sve")


def compile_and_try(job: Job) -> Compiled:
    """Compiles a package, and calls it once."""
    # It leaves a copy of the weights there, and this process's temporary folder is removed.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    program = torch.export.load(job.source)
    given = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")[-len(job.inputs) :]]
    if not all(isinstance(value, torch.Tensor) for value in given):
        raise AttemptFailedError("the code branches on a whole number, and a package takes only tensors")
    _require_device(program.graph, job.device)
    made = [node.meta["val"] for node in program.graph.output_node().args[0]]
    inputs, outputs = _ports(job.inputs, given), _ports(job.outputs, made)
    sides = [[(port.name, port.dtype, port.shape) for port in ports] for ports in (inputs, outputs)]
    metadata = {PORTS_KEY: json.dumps([*sides, [str(tensor.device) for tensor in given]])}
    target_settings, flags = _choose_instructions()
    job.folder.mkdir(parents=True)
    path = job.folder / Inductor.file_name
    # A CPU's kernels are one C++ file. A GPU's are compiled one by one, and a model has hundreds.
    threads = 1 if job.device == "cpu" else min(usable_cores(), _MAX_COMPILE_THREADS)
    settings = _SETTINGS | target_settings | {"aot_inductor.metadata": metadata, "compile_threads": threads}
    reason = _why_only_in_glue(program.graph, (*inputs, *outputs))
    if job.runs_beside_module:
        settings, reason = settings | torch_compat.WEIGHTS_APART, READS_LENT_WEIGHTS
    named_inputs = dict(zip(job.inputs, given, strict=True))
    conditions, weights = torch_compat.compile_package(program, named_inputs, path, settings)
    _write_weights(weights, path)
    del program, weights
    PackageRunner(path, job.device)(job.trial_feed(inputs))
    needs = Needs(platform.machine(), flags, torch_version(), compute_capability(job.device))
    return Compiled(path, inputs, outputs, needs=needs, why_only_in_glue=reason, conditions=conditions)


def _write_weights(weights: Mapping[str, torch.Tensor], package: Path) -> None:
    """Writes each weight into a file beside the package, named by its digest, and lists them in the package."""
    if not weights:
        return
    digests = {name: save_weight(weight, package) for name, weight in weights.items()}
    with zipfile.ZipFile(package, "a") as archive:
        # PyTorch allows only one folder at the top.
        archive.writestr(f"{archive.namelist()[0].partition('/')[0]}/{WEIGHTS_LIST}", json.dumps(digests))


def _require_device(graph: torch.fx.Graph, device: str) -> None:
    """Refuses a module that is not where its graph is to run. Unlike ONNX, a program names each tensor's device."""
    values = [node.meta.get("val") for node in graph.nodes]
    gpus = {str(value.device) for value in values if isinstance(value, torch.Tensor) and not value.is_cpu}
    if (place := ", ".join(sorted(gpus)) or "cpu") != device:
        raise AttemptFailedError(f"a package runs where its module is, which is {place} and not {device}")


def _why_only_in_glue(graph: torch.fx.Graph, ports: Sequence[Port]) -> str | None:
    """Says why Triton's native backend would refuse the package, or answer otherwise than it was proven to."""
    for port in ports:
        if port.dtype in UNKNOWN_DTYPES:
            return f"Triton's torch_aoti cannot exchange {port.dtype}"
    for node in graph.nodes:
        value = node.meta.get("val")
        is_fp32_on_gpu = isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == torch.float32
        if is_fp32_on_gpu and str(node.target).startswith(("aten.conv", "aten._conv")):
            return "Triton's torch_aoti would run its convolutions in TF32"
    return None


def _ports(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> tuple[Port, ...]:
    """Describes the fake tensors of a program. A symbolic size becomes -1."""
    return tuple(
        Port(name, dtype_name(tensor.dtype), tuple(size if isinstance(size, int) else -1 for size in tensor.shape))
        for name, tensor in zip(names, tensors, strict=True)
    )


def _choose_instructions() -> tuple[dict[str, Any], tuple[str, ...]]:
    """Returns settings for the compiler, and the CPU flags that its code then needs.

    AVX2 runs on any x86 server. Products and convolutions call PyTorch, which uses the best that the CPU has.
    """
    if set(_AVX2) <= cpu_flags() and torch_compat.CAN_CHOOSE_INSTRUCTIONS:
        return {"cpp.march": "", "cpp.simdlen": 256}, _AVX2
    return {}, tuple(sorted(flag for flag in cpu_flags() if flag.startswith(_INSTRUCTION_SETS)))
