"""Turns a trace into ONNX files."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from ..backends.onnx_files import save_model
from ..errors import AttemptFailedError
from ..runtime.dispatch.guard import IN_RANGE
from .cutting import cut
from .trace import Trace, exporting

OPSET = 20
"""Every Triton release in `releases` loads it, and so does TensorRT 10.12."""
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


@dataclass(frozen=True)
class Piece:
    module: str
    path: Path


def export_trace(trace: Trace, module: torch.nn.Module, path: str, folder: Path) -> list[Piece]:
    outputs = [name for name, _, _ in trace.outcome.outputs]
    taps = [(owner, [f"step.{step}.{n}" for n in range(count)]) for step, (owner, count) in enumerate(trace.taps)]
    with exporting(module):
        program = torch.onnx.export(
            trace.program,
            dynamo=True,
            verbose=False,
            opset_version=OPSET,
            input_names=trace.input_names,
            output_names=[*outputs, *(name for _, names in taps for name in names), IN_RANGE],
        )
        assert program is not None
    # The metadata holds stack traces, with the paths of the machine that built it.
    model = ClearMetadataAndDocStringPass()(program.model).model
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.metadata_props.clear()
    pieces: list[Piece] = []
    for owner, part in cut(model, taps or [(path, [])], outputs + [IN_RANGE] * bool(trace.index_sources)):
        if not part.graph.inputs:
            raise AttemptFailedError("its result does not depend on its inputs")
        if any(node.op_type.startswith(_RANDOM_OPERATORS) for node in part.graph.all_nodes()):
            raise AttemptFailedError("it draws random numbers")
        pieces.append(Piece(owner, save_model(part, folder / f"step-{len(pieces)}")))
    return pieces
