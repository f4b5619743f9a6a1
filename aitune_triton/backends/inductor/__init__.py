"""PyTorch's AOTInductor, on the CPU or with CUDA."""

import importlib.util
import os
import shutil
from collections.abc import Sequence

from ...records.releases import Release
from ...runtime.specs import Port
from ..base import Backend, Compiled, Job, SourceFormat
from .cuda_toolkit import find_toolkit, point_compiler_at_cuda
from .rules import InductorRules

# 26.03 and 26.04 have the platform too, but load only a package with exactly two inputs.
_FIRST_WITH_PACKAGES = "26.05"


class Inductor(Backend):
    """Compiles a traced program to a package of machine code. So it takes what ONNX cannot express."""

    name = "inductor"
    title = "Inductor"
    source = SourceFormat.PROGRAM
    file_name = "model.pt2"
    runner = f"{__name__}.runner:PackageRunner"
    runs_in_glue = True
    runs_on_torch_threads = True
    # A graph takes up to a minute to compile, and ONNX Runtime's was faster on every model measured.
    is_reserve = True
    platform = ("pytorch", "torch_aoti")
    rules = InductorRules()

    def compile(self, job: Job) -> Compiled:
        if job.device != "cpu":
            point_compiler_at_cuda()
        from .compiler import compile_and_try

        return compile_and_try(job)

    def why_unavailable(self, device: str) -> str | None:
        if not shutil.which(compiler := os.environ.get("CXX", "g++")):
            return f"it needs a C++ compiler, and {compiler} is not found (apt install g++, or set CXX)"
        if device != "cpu" and not importlib.util.find_spec("triton"):
            return "on a GPU it needs the triton package, which comes with a CUDA build of PyTorch"
        if device != "cpu" and not find_toolkit():
            return "on a GPU it needs the headers of a CUDA toolkit, and none is found (install one, or set CUDA_HOME)"
        return None

    def why_cannot_run(self, device: str) -> str | None:
        """Returns None, as a package needs no compiler."""
        return None

    def has_triton_model(self, release: Release) -> bool:
        return release.name >= _FIRST_WITH_PACKAGES

    def config_names(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, str]:
        sides = (("INPUT", inputs), ("OUTPUT", outputs))
        return {port.name: f"{side}__{place}" for side, ports in sides for place, port in enumerate(ports)}

    def config_parameters(self, threads: int) -> dict[str, str]:
        return {"INTRA_OP_THREAD_COUNT": str(threads)} if threads else {}
