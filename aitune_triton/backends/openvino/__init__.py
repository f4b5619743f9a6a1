"""Intel's OpenVINO, on the CPU."""

import importlib.util
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...records.releases import Release
from ..base import Backend, Compiled, Job, SourceFormat
from ..conversion import Conversion


class OpenVino(Backend):
    """Runs the exported file of an ordinary network, in the glue's process."""

    name = "openvino"
    title = "OpenVINO"
    source = SourceFormat.ONNX
    file_name = "model.xml"
    runner = f"{__name__}.runner:OpenVinoRunner"
    runs_in_glue = True
    # It gains only on large batches and some CPUs, and other libraries install it too.
    only_when_named = True
    distributions = ("openvino",)

    def compile(self, job: Job) -> Compiled:
        from .compiler import compile_and_try

        return compile_and_try(job)

    def why_unavailable(self, device: str) -> str | None:
        if device != "cpu":
            return "it runs only on a CPU"
        if not importlib.util.find_spec("openvino"):
            return "it is not installed (pip install 'aitune-triton[openvino]')"
        return None

    def conversions(self, precision: str, device: str, release: Release) -> Sequence[Conversion]:
        known = super().conversions(precision, device, release)
        return [conversion for conversion in known if precision == "int8" and not conversion.mixes_rows]

    def has_triton_model(self, release: Release) -> bool:
        """Returns False, as the native backend would not decline the integers that OpenVINO rounds."""
        return False

    def write_for_glue(self, graphs: Mapping[str, Path], folder: Path, device: str) -> None:
        for file_name, path in graphs.items():
            for suffix in (".xml", ".bin"):
                shutil.copyfile(path.with_suffix(suffix), (folder / file_name).with_suffix(suffix))
