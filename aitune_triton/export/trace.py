"""Traces a module with `torch.export`, which refuses to guess at a branch on values."""

import builtins
import contextlib
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.export._patches as rnn_patches
import torch.fx.experimental._config as shape_config

from ..errors import AttemptFailedError, summarize
from ..host.files import is_installed_code
from ..records.capture import CallGroup, RecordedCall
from ..runtime.dispatch.guard import input_name, number_tensor
from ..runtime.onnx_module import OnnxModule
from ..runtime.specs import Outcome
from ..runtime.values.class_names import ClassTable
from .conditions import Axis, Condition, assumed_conditions
from .flat_module import Constants, Findings, FlatModule
from .passes.attention import fused_attention_paths, rewrite_attention
from .passes.index_checks import IndexChecks, add_index_checks
from .passes.integers import keep_integers_exact

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trace:
    program: Any
    input_names: tuple[str, ...]
    outcome: Outcome
    taps: tuple[tuple[str, int], ...] = ()
    conditions: tuple[Condition, ...] = ()
    index_limits: tuple[tuple[int, int], ...] = ()
    index_sources: tuple[str, ...] = ()
    fails_together: bool = False
    read_conditions: Callable[[], Sequence[Condition]] = tuple
    """The conditions as they now stand: turning the trace into ONNX can add more."""


def trace_module(
    module: torch.nn.Module,
    group: CallGroup,
    example: RecordedCall,
    dynamic: Sequence[Axis],
    constants: Constants,
    classes: ClassTable,
    cut_at: Mapping[str, torch.nn.Module] | None = None,
) -> Trace:
    if any(isinstance(member, OnnxModule) for member in module.modules()):
        raise AttemptFailedError("it holds an ONNX file, which is tuned on its own")
    tensors = {place: t if t.ndim else t.reshape(1) for place, t in enumerate(example.tensors()) if t.numel()}
    numbers = {
        n: number_tensor(v) for n, v, c in zip(group.number_names, example.numbers, constants, strict=True) if c is None
    }
    names = [*(group.tensor_names[place] for place in tensors), *numbers]
    if not tensors:
        raise AttemptFailedError("it is given no tensor, or only empty ones")
    axes = [{axis: torch.export.Dim.AUTO for tensor, axis in dynamic if tensor == place} for place in tensors]
    findings, arguments = Findings(), (*tensors.values(), *numbers.values())
    with exporting(module):
        program = torch.export.export(
            FlatModule(module, group.signature, constants, classes, cut_at, findings),
            arguments,
            dynamic_shapes={"inputs": (*axes, *({} for _ in numbers))},
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=False,
        )
        inputs = [
            n for n in program.graph.find_nodes(op="placeholder") if n.name in program.graph_signature.user_inputs
        ]
        fakes = {place: n.meta["val"] for place, n in zip(tensors, inputs, strict=False)}
        conditions = assumed_conditions(fakes, dynamic)
        checks: IndexChecks = add_index_checks(program.graph, inputs)
        eager = FlatModule(module, group.signature, constants, classes, None, Findings())
        rewrite_attention(program.graph, fused_attention_paths(eager, arguments))
        keep_integers_exact(program.graph)
        program.graph_module.recompile()
    if not findings.outcome.outputs:
        raise AttemptFailedError("it computes nothing")
    return Trace(
        program,
        tuple(map(input_name, names)),
        findings.outcome,
        tuple(findings.taps),
        tuple(conditions),
        tuple((list(tensors)[place], limit) for place, limit in checks.limits.items()),
        tuple(names[place] for place in checks.flagged),
        checks.fails_together,
        lambda: assumed_conditions(fakes, dynamic),
    )


@contextlib.contextmanager
def exporting(module: torch.nn.Module) -> Iterator[None]:
    """The exporter's settings. Its failures become one line each."""
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            # Without this, the exporter takes every dynamic size to be 2 or more, and keeps no note of it.
            stack.enter_context(shape_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
            stack.enter_context(_symbolic_len(module))
            if any(isinstance(member, torch.nn.RNNBase) for member in module.modules()):
                stack.enter_context(rnn_patches.register_lstm_while_loop_decomposition())
                stack.enter_context(rnn_patches.register_gru_while_loop_decomposition())
            if not logger.isEnabledFor(logging.DEBUG):
                stack.enter_context(_quiet())
            yield
    except AttemptFailedError:
        raise
    except Exception as error:
        logger.debug("the export failed", exc_info=True)
        raise AttemptFailedError(_explain(error)) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def _symbolic_len(module: torch.nn.Module) -> Iterator[None]:
    """The built-in `len(tensor)` must return an int, which would fix the batch size."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else builtins.len(value)

    forwards = [getattr(member.forward, "__wrapped__", member.forward) for member in module.modules()]
    homes = {getattr(getattr(forward, "func", forward), "__module__", "") or "" for forward in forwards}
    spaces = [
        vars(sys.modules[home])
        for home in homes
        if home in sys.modules and not home.startswith(("torch.", "aitune_triton."))
    ]
    spaces = [space for space in spaces if "len" not in space]
    for space in spaces:
        space["len"] = length
    try:
        yield
    finally:
        for space in spaces:
            del space["len"]


def _explain(error: BaseException) -> str:
    frames: list[traceback.FrameSummary] = []
    cause: BaseException | None = error
    while cause is not None:
        frames += traceback.extract_tb(cause.__traceback__)
        cause = cause.__cause__
    frames = [frame for frame in frames if not frame.filename.startswith("<")]
    own = [frame for frame in frames if not is_installed_code(frame.filename)]
    outside = [
        frame for frame in frames if not {"torch", "aitune_triton", "contextlib.py"} & set(Path(frame.filename).parts)
    ]
    summary = summarize(error)
    if "GuardOnDataDependentSymNode" in summary or "DataDependentOutputException" in summary:
        summary = "the code depends on the values in a tensor"
    elif ".numpy()" in summary:
        summary = "the code leaves PyTorch for NumPy"
    if not (frame := next(reversed(own or outside), None)):
        return summary
    return f"{summary} ({Path(frame.filename).name}, line {frame.lineno}: {frame.line})"
