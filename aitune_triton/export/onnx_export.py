"""Turns a trace into ONNX files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from ..backends.graph_store import STORE_FOLDER, store_model
from ..errors import AttemptFailedError
from ..runtime.graphs.guard import CHECKS_HOLD
from .cutting import cut
from .exporter_settings import exporting
from .faithful_operators import notes_on_operators
from .grouped_products import grouped_product_translations
from .optimiser import optimise
from .passes.table import LATE_REWRITES, LOWERINGS, REWRITES, TRANSLATIONS, rewrite_lowered
from .sources import Piece, Source, output_names, tap_names
from .torch_compat import exporter_stages
from .trace import Trace

_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


@dataclass(frozen=True)
class Translation:
    """A trace in ONNX's operators. Nothing has been computed from the weights yet."""

    model: ir.Model
    notes: Sequence[str]


def write_onnx(trace: Trace, module: torch.nn.Module, path: str, scratch: Path) -> Source:
    return write_translation(translate(trace, module), trace, module, path, scratch)


def write_translation(
    translation: Translation, trace: Trace, module: torch.nn.Module, path: str, scratch: Path
) -> Source:
    model = translation.model
    with exporting(module):
        optimise(model)
    _name_ports(model, trace)
    outputs = [name for name, _, _ in trace.outcome.outputs] + [CHECKS_HOLD] * bool(trace.checks.messages)
    pieces: list[Piece] = []
    for owner, part in cut(model, tap_names(trace) or [(path, [])], outputs):
        if not part.graph.inputs:
            raise AttemptFailedError("its result does not depend on its inputs")
        if any(node.op_type.startswith(_RANDOM_OPERATORS) for node in part.graph.all_nodes()):
            raise AttemptFailedError("it draws random numbers")
        names = ([str(value.name) for value in values] for values in (part.graph.inputs, part.graph.outputs))
        pieces.append(Piece(owner, store_model(part, scratch / STORE_FOLDER), *names))
    return Source(pieces, translation.notes)


def translate(trace: Trace, module: torch.nn.Module) -> Translation:
    notes = notes_on_operators(trace.program)
    for rewrite in REWRITES:
        rewrite(trace.program.graph, trace.checks)
    trace.program.graph_module.recompile()
    translations = TRANSLATIONS | grouped_product_translations(trace.program.graph)
    with exporting(module):
        program = exporter_stages.decompose(trace.program, LOWERINGS, translations)
        exporter_stages.promote_types(program)
        rewrite_lowered(program, trace.checks, LATE_REWRITES)
        model = exporter_stages.translate(program, translations)
        # The metadata holds stack traces, with the paths of the machine that built it.
        ClearMetadataAndDocStringPass()(model)
    return Translation(model, notes)


def _name_ports(model: ir.Model, trace: Trace) -> None:
    graph = model.graph
    for value, name in zip((*graph.inputs, *graph.outputs), (*trace.input_names, *output_names(trace)), strict=True):
        value.name = name
    _take_numbers_as_vectors(graph)
    ClearMetadataAndDocStringPass()(model)
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.metadata_props.clear()


def _take_numbers_as_vectors(graph: ir.Graph) -> None:
    """Gives each input of rank 0 the shape [1], as Triton has no rank 0."""
    for value in [value for value in graph.inputs if value.shape is not None and value.shape.rank() == 0]:
        squeeze = ir.node("Squeeze", [None], name=f"{value.name}/squeeze")
        (number,) = squeeze.outputs
        number.name, number.type, number.shape = f"{value.name}/number", value.type, value.shape
        value.replace_all_uses_with(number)
        squeeze.replace_input_with(0, value)
        value.shape = ir.Shape([1])
        graph.insert_before(graph.node(0), squeeze)
