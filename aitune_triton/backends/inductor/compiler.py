"""A saved `torch.export` program to an AOTInductor package."""

import json
import os
import platform
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...errors import AttemptFailedError
from ...runtime.graphs.hardware import compute_capability, cpu_flags, torch_version
from ...runtime.specs import Needs, Port
from ...runtime.values.dtypes import dtype_name
from ..base import Compiled, Job
from . import Inductor, torch_compat
from .runner import PORTS_KEY, PackageRunner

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
    "compile_threads": 1,
    # The wrapper only calls kernels, and optimising it is a third of a small graph's compilation.
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
_AVX2 = ("avx2", "f16c", "fma")
_INSTRUCTION_SETS = ("amx", "asimd", "avx", "bf16", "bmi", "f16c", "fma", "i8mm", "sha", "sse", "ssse", "sve")


def compile_and_try(job: Job) -> Compiled:
    # It leaves a copy of the weights there, and this process's temporary folder is removed.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    program = torch.export.load(job.source)
    given = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")[-len(job.inputs) :]]
    if not all(isinstance(value, torch.Tensor) for value in given):
        raise AttemptFailedError("the code branches on a whole number, and a package takes only tensors")
    made = [node.meta["val"] for node in program.graph.output_node().args[0]]
    inputs, outputs = _ports(job.inputs, given), _ports(job.outputs, made)
    sides = [[(port.name, port.dtype, port.shape) for port in ports] for ports in (inputs, outputs)]
    metadata = {PORTS_KEY: json.dumps([*sides, [str(tensor.device) for tensor in given]])}
    target_settings, flags = _choose_instructions()
    job.folder.mkdir(parents=True)
    path, settings = job.folder / Inductor.file_name, _SETTINGS | target_settings | {"aot_inductor.metadata": metadata}
    conditions = torch_compat.compile_package(program, dict(zip(job.inputs, given, strict=True)), path, settings)
    del program
    with np.load(job.feeds[0]) as arrays:
        feed = {port.name: torch.from_numpy(arrays[port.name]).to(getattr(torch, port.dtype)) for port in inputs}
    PackageRunner(path, job.device)(feed)
    needs = Needs(platform.machine(), flags, torch_version(), compute_capability(job.device))
    return Compiled(path, inputs, outputs, needs=needs, conditions=conditions)


def _ports(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> tuple[Port, ...]:
    return tuple(
        Port(name, dtype_name(tensor.dtype), tuple(size if isinstance(size, int) else -1 for size in tensor.shape))
        for name, tensor in zip(names, tensors, strict=True)
    )


def _choose_instructions() -> tuple[dict[str, Any], tuple[str, ...]]:
    """Settings for the compiler, and the CPU flags that its code then needs.

    AVX2 runs on any x86 server. Products and convolutions call PyTorch, which uses the best that the CPU has.
    """
    if set(_AVX2) <= cpu_flags() and torch_compat.CAN_CHOOSE_INSTRUCTIONS:
        return {"cpp.march": "", "cpp.simdlen": 256}, _AVX2
    return {}, tuple(sorted(flag for flag in cpu_flags() if flag.startswith(_INSTRUCTION_SETS)))
