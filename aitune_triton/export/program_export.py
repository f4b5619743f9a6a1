"""Turns a trace into a saved `torch.export` program."""

import copy
import tempfile
from pathlib import Path

import torch

from ..errors import AttemptFailedError
from .exporter_settings import exporting
from .passes import division
from .passes.assertions import check_assertions
from .passes.attention import rewrite_fused_attention
from .passes.index_checks import check_every_index
from .passes.nan_checks import check_for_nan
from .passes.table import rewrite_lowered
from .sources import Piece, Source, output_names
from .torch_compat import exporter_stages
from .trace import Trace

# Whether these draw numbers depends on their arguments.
_MAY_DRAW = ("dropout", "attention", "lstm", "gru", "rnn", "rrelu")


def write_program(trace: Trace, module: torch.nn.Module, path: str, scratch: Path) -> Source:
    """Saves a trace as a `torch.export` program.

    It is not cut into steps, and takes a whole number that the code branches on as an `int`.
    """
    file, checks = Path(tempfile.mkdtemp(dir=scratch), "model.pt2"), copy.copy(trace.checks)
    rewrite_fused_attention(trace.program.graph)
    trace.program.graph_module.recompile()
    with exporting(module):
        program = exporter_stages.lower(trace.program, [division.LOWERINGS])
        if any(map(_draws_numbers, program.graph.nodes)):
            raise AttemptFailedError("it draws random numbers")
        # In compiled code a failed assertion ends the process.
        rewrite_lowered(program, checks, (check_for_nan, check_assertions, check_every_index))
        program.graph_module.recompile()
        torch.export.save(program, file)
    trace.checks.fails_together |= checks.fails_together
    return Source([Piece(trace.taps[-1][0] if trace.taps else path, file, trace.input_names, output_names(trace))])


def _draws_numbers(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    if not any(word in str(node.target) for word in _MAY_DRAW):
        return True
    given = node.normalized_arguments(torch.nn.Module(), normalize_to_only_use_kwargs=True)
    arguments = given.kwargs if given else {}
    is_training = arguments.get("train", arguments.get("training", True))
    return bool(is_training and next((arguments[key] for key in ("dropout_p", "dropout", "p") if key in arguments), 1))
