"""The table of source formats."""

from collections.abc import Callable
from pathlib import Path

import torch

from ..backends.base import SourceFormat
from .exporter_settings import exporting
from .onnx_export import write_onnx
from .sources import Piece, Source, output_names
from .trace import Trace

Writer = Callable[[Trace, torch.nn.Module, str, Path], Source]
"""Given a trace, its module, that module's path and an empty folder."""


def write_program(trace: Trace, module: torch.nn.Module, path: str, folder: Path) -> Source:
    """It is not cut into steps, and takes a whole number that the code branches on as an `int`."""
    file = folder / "model.pt2"
    trace.program.graph_module.recompile()
    with exporting(module):
        torch.export.save(trace.program.run_decompositions({}), file)
    return Source([Piece(trace.taps[-1][0] if trace.taps else path, file, trace.input_names, output_names(trace))])


# ONNX comes last, as it rewrites the trace.
WRITERS: dict[SourceFormat, Writer] = {SourceFormat.PROGRAM: write_program, SourceFormat.ONNX: write_onnx}
