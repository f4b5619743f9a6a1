"""Traces a module with `torch.export`, which refuses to guess at a branch on values."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import AttemptFailedError
from ..host.files import is_installed_code, users_modules
from ..records.capture import CallGroup, RecordedCall
from ..runtime.graphs.guard import input_name, number_tensor
from ..runtime.onnx_module import OnnxModule
from ..runtime.specs import Outcome, Reads
from ..runtime.state.frozen import ENVIRONMENT_PREFIX, ReadState
from ..runtime.state.snapshot import Snapshot
from ..runtime.state.walker import names_in
from ..runtime.values.calls import Binder, rebuild_call
from ..runtime.values.class_names import ClassTable
from ..runtime.values.signatures import signature_of
from ..runtime.values.unread import ArgumentReadError, leaving_unread
from .conditions import Condition, assumed_conditions
from .exporter_settings import exporting
from .flat_module import Findings, FlatModule, Variables
from .inspected_inputs import inspected_inputs
from .observation import Observation
from .passes.attention import mark_fused_attention
from .passes.index_checks import add_index_checks
from .passes.unread_positions import skip_unread_positions
from .passes.value_checks import ValueChecks
from .whole_length import may_read_whole_length


@dataclass(frozen=True)
class Trace:
    """One path through a module's code, as a program on tensors."""

    program: Any
    input_names: tuple[str, ...]
    outcome: Outcome
    reads: Reads
    checks: ValueChecks = field(default_factory=ValueChecks)
    taps: tuple[tuple[str, int], ...] = ()
    index_limits: tuple[tuple[int, int], ...] = ()
    conditions: Callable[[], Sequence[Condition]] = tuple
    """As they now stand: writing the trace in another format can add more."""
    inspected_inputs: frozenset[str] = frozenset()
    may_read_whole_length: bool = True


def observe_call(module: torch.nn.Module, group: CallGroup, example: RecordedCall, classes: ClassTable) -> Observation:
    """Runs a call in PyTorch to see what its Python reads, and refuses one that no trace could stand for."""
    if any(isinstance(member, OnnxModule) for member in module.modules()):
        raise AttemptFailedError("it holds an ONNX file, which is tuned on its own")
    if not any(tensor.numel() for tensor in example.tensors()):
        raise AttemptFailedError("it is given no tensor, or only empty ones")
    eager = Observation()
    _run_eagerly(module, group, example, classes, eager.watching_everything())
    if eager.outside_read:
        raise AttemptFailedError(f"{eager.outside_read}, which a graph would freeze")
    return eager


def trace_module(
    module: torch.nn.Module,
    group: CallGroup,
    example: RecordedCall,
    variables: Variables,
    classes: ClassTable,
    cut_at: Mapping[str, torch.nn.Module] | None = None,
    eager: Observation | None = None,
) -> Trace:
    """Traces `module` on the call `example`, with `variables` left open, and adds the checks on indices.

    Raises `AttemptFailedError` if no trace can stand for the call. `cut_at` holds the modules at which an ensemble is
    cut, and `eager` is the result of `observe_call`, if the caller has it already.
    """
    eager = eager or observe_call(module, group, example, classes)
    tensors = {place: t if t.ndim else t.reshape(1) for place, t in enumerate(example.tensors()) if t.numel()}
    run_eagerly = functools.partial(_run_eagerly, module, group, example, classes)
    number_place, auto = len(example.shapes), torch.export.Dim.AUTO
    numbers = {
        index: value if (number_place, index) in variables.axes else number_tensor(value)
        for index, value in enumerate(example.numbers)
        if variables.constants[index] is None
    }
    dynamic: list[Any] = [{axis: auto for tensor, axis in variables.axes if tensor == place} for place in tensors]
    dynamic += [auto if isinstance(number, int) else {} for number in numbers.values()]
    findings = Findings()
    group.enter_state()
    with _left_as_it_is(module), exporting(module):
        program = torch.export.export(
            FlatModule(module, group.signature, variables, classes, cut_at, findings),
            (*tensors.values(), *numbers.values()),
            dynamic_shapes={"inputs": tuple(dynamic)},
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=False,
        )
    for key, place in findings.observation.errors.items():
        if key not in eager.errors:
            raise AttemptFailedError(f"the code caught an error of the tracer ({place}), so the trace lacks a branch")
    if not findings.outcome.outputs:
        raise AttemptFailedError("it computes nothing")

    inputs = program.graph.find_nodes(op="placeholder")[-len(dynamic) :]
    fakes = [node.meta["val"] for node in inputs]
    sizes: dict[int, Any] = {place: fake.shape for place, fake in zip(tensors, fakes, strict=False)}
    sizes[number_place] = dict(zip(numbers, fakes[len(tensors) :], strict=True))
    open_sizes = {(place, axis): sizes[place][axis] for place, axis in variables.axes}
    if any(place == number_place and isinstance(size, int) for (place, _), size in open_sizes.items()):
        raise AttemptFailedError("the code depends on the value of a number")

    names = [*(group.tensor_names[place] for place in tensors), *(group.number_names[index] for index in numbers)]
    checks = ValueChecks(program.graph, dict(zip(inputs, names, strict=True)))
    inspected = inspected_inputs(program.graph, checks.inputs)
    reads_length = may_read_whole_length(program.graph, inputs)
    index_limits = add_index_checks(program.graph, checks)
    mark_fused_attention(program.graph, module, run_eagerly)
    skip_unread_positions(program.graph, program.graph.output_node().args[0][len(findings.outcome.outputs) : -1])
    group.enter_state()
    return Trace(
        program,
        tuple(map(input_name, names)),
        findings.outcome,
        reads_of(module, eager),
        checks,
        tuple(findings.taps),
        tuple((list(tensors)[place], limit) for place, limit in index_limits.items()),
        functools.partial(assumed_conditions, open_sizes),
        inspected,
        reads_length,
    )


def reads_of(module: torch.nn.Module, observation: Observation) -> Reads:
    names = sorted({name for code in observation.codes for name in names_in(code)})
    # A notebook's or a script's own code has no file to tell it by.
    has_loose_code = any(not is_installed_code(code.co_filename) for code in observation.codes)
    homes = sorted({*users_modules(), *(["__main__"] if has_loose_code else [])})
    names += [f"{ENVIRONMENT_PREFIX}{variable}" for variable in sorted(observation.environment)]
    return Reads(tuple(names), tuple(homes), ReadState(module, names, homes).digest)


@contextlib.contextmanager
def _left_as_it_is(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what `torch.export` does to a module: it replaces each list and dict by a copy, which nothing shares."""
    before = Snapshot(module, {}, in_full=())
    try:
        yield
    finally:
        before.restore()


def _run_eagerly(
    module: torch.nn.Module, group: CallGroup, call: RecordedCall, classes: ClassTable, watcher: Any
) -> None:
    """Replays a recorded call in PyTorch, inside the context manager `watcher`."""
    group.enter_state()
    arguments = rebuild_call(group.signature, call.tensors(), call.numbers, classes)
    binder = Binder(signature_of(module.forward))
    try:
        with torch.no_grad(), leaving_unread(arguments), watcher:
            binder.call(module.forward, arguments)
    except ArgumentReadError as error:
        raise AttemptFailedError(str(error)) from None
