"""The table of source formats."""

from collections.abc import Callable
from pathlib import Path

import torch

from ..backends.base import SourceFormat
from .onnx_export import write_onnx
from .program_export import write_program
from .sources import Source
from .trace import Trace

Writer = Callable[[Trace, torch.nn.Module, str, Path], Source]
"""Given a trace, its module, that module's path and the folder under which all traces of the build are written."""

# ONNX comes last, as it rewrites the trace.
WRITERS: dict[SourceFormat, Writer] = {SourceFormat.PROGRAM: write_program, SourceFormat.ONNX: write_onnx}
