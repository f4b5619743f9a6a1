"""ONNX Runtime, on the CPU or with CUDA."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...records.releases import Release
from ..base import Backend, Compiled, Job, SourceFormat, copy_lent_weights
from ..conversion import Conversion
from ..precisions import FULL_PRECISION
from .rules import OnnxRuntimeRules

_FUSION = Conversion("fp32 fused", FULL_PRECISION, f"{__name__}.fusion:fuse", f"{__name__}.fusion:is_worth_fusing")
# Earlier releases lack inputs of MultiHeadAttention that the fusions use.
_FIRST_WITH_FUSION = "25.08"
_FIRST_WITH_RIGHT_POOLING = "25.03"


class OnnxRuntime(Backend):
    """Runs the exported file as it is."""

    name = "onnxruntime"
    title = "ONNX Runtime"
    source = SourceFormat.ONNX
    file_name = "model.onnx"
    # In `runtime`, as `OnnxModule` runs on it too.
    runner = "aitune_triton.runtime.graphs.onnx_runner:OnnxRunner"
    embedded_model = f"{__name__}.embedded_model"
    runs_in_glue = True
    distributions = ("onnxruntime", "onnxruntime-gpu")
    rules = OnnxRuntimeRules()
    served_graph = f"{__name__}.served_session:ServedSession"

    def compile(self, job: Job) -> Compiled:
        from .compiler import compile_job

        return compile_job(job)

    def why_unavailable(self, device: str) -> str | None:
        from ...runtime.graphs.onnx_session import has_cuda_provider

        if device != "cpu" and not has_cuda_provider():
            return "this onnxruntime has no CUDA provider (pip install --force-reinstall --no-deps onnxruntime-gpu)"
        return None

    def conversions(self, precision: str, device: str, release: Release) -> Sequence[Conversion]:
        if precision == FULL_PRECISION and release.name >= _FIRST_WITH_FUSION:
            return [_FUSION]
        return super().conversions(precision, device, release)

    def config_parameters(self, threads: int) -> dict[str, str]:
        return {"intra_op_thread_count": str(threads)} if threads else {}

    def cuda_options(self) -> dict[str, str]:
        from ...runtime.graphs.onnx_session import CUDA_OPTIONS

        return CUDA_OPTIONS

    def release_problems(self, path: Path, release: Release) -> Iterator[str]:
        from ..onnx_files import opset_of, read_structure

        model = read_structure(path)
        versions = (("IR version", model.ir_version, release.ir_version), ("opset", opset_of(model), release.opset))
        yield from (f"its {what} is {version}, above {limit}" for what, version, limit in versions if version > limit)

    def why_release_differs(self, path: Path, release: Release) -> str | None:
        from ..onnx_files import all_nodes, read_structure

        if release.name >= _FIRST_WITH_RIGHT_POOLING:
            return None
        for node in all_nodes(read_structure(path).graph):
            if any(attribute.name == "ceil_mode" and attribute.i for attribute in node.attribute):
                return f"before Triton {_FIRST_WITH_RIGHT_POOLING}, pooling with ceil_mode is wrong at some sizes"
        return None

    def write_for_glue(self, graphs: Mapping[str, Path], folder: Path, device: str) -> None:
        from ...runtime.worker.bundle import SAVED_FILE
        from .shared_weights import write_with_shared_weights

        write_with_shared_weights(graphs, folder / SAVED_FILE.name, packs=device == "cpu")
        copy_lent_weights(graphs.values(), folder)
