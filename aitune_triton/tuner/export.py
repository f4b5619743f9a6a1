"""Turns a trace into ONNX files."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch

from ..runtime.gate import IN_RANGE
from .cutting import cut
from .failure import AttemptFailedError
from .onnx_files import all_nodes, save_model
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
    whole = folder / "whole"
    whole.mkdir(parents=True)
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
        program.save(whole / "model.onnx", external_data=True)
    del program
    model = onnx.load(whole / "model.onnx", load_external_data=False)
    _drop_metadata(model.graph)
    pieces: list[Piece] = []
    for owner, part in cut(model, taps or [(path, [])], outputs + [IN_RANGE] * bool(trace.index_sources)):
        if not part.graph.input:
            raise AttemptFailedError("its result does not depend on its inputs")
        if any(node.op_type.startswith(_RANDOM_OPERATORS) for node in all_nodes(part.graph)):
            raise AttemptFailedError("it draws random numbers")
        onnx.load_external_data_for_model(part, str(whole))
        pieces.append(Piece(owner, save_model(part, folder / f"step-{len(pieces)}")))
    shutil.rmtree(whole)
    return pieces


def _drop_metadata(graph: onnx.GraphProto) -> None:
    """It holds stack traces, with the paths of the machine that built it."""
    for item in (*all_nodes(graph), *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
