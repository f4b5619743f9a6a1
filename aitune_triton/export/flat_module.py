"""A module as a function from tensors to tensors, which is what the exporter can trace.

While it is traced it works out the call's `Outcome`: where each graph output goes in the result or the arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..runtime.graphs.guard import output_name
from ..runtime.graphs.stand_in import ForwardStandIn, installed
from ..runtime.specs import Node, Outcome
from ..runtime.values.calls import Binder, rebuild_call
from ..runtime.values.class_names import ClassTable
from ..runtime.values.signatures import signature_of
from ..runtime.values.tree import Flattener, NotFlattenableError
from ..runtime.values.unread import describe
from .conditions import Axis
from .observation import Observation
from .torch_compat import assume_equal, version_of

Constants = tuple[int | float | None, ...]


class _OutputFlattener(Flattener):
    """Numbers that the graph computes become tensors; the others are constants."""

    def visit_stand_in(self, value: Any, path: str) -> Node:
        raise NotFlattenableError(f"it hands on {describe(path, value.__class__)}")

    def visit_number(self, value: Any, path: str) -> Node:
        if type(value) in (int, float):
            return ("constant", value)
        if id(value) not in self._seen:
            dtype = torch.int64 if isinstance(value, torch.SymInt) else torch.float64
            self.numbers.append(value)
            self._seen[id(value)] = ("item", self.visit(torch.scalar_tensor(value, dtype=dtype), path)[1])
        return self._seen[id(value)]


class _Tap(ForwardStandIn):
    """Notes the tensors that each call of a module makes, so that the graph can be cut there."""

    def __init__(
        self, module: torch.nn.Module, path: str, taps: list[tuple[str, list[torch.Tensor]]], inside: list[str]
    ) -> None:
        super().__init__(module)
        self._path = path
        self._taps = taps
        self._inside = inside

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return self.original(*args, **kwargs)
        given = set(map(id, _tensors_in((args, kwargs))))
        self._inside.append(self._path)
        result = self.original(*args, **kwargs)
        self._inside.pop()
        made = [t.clone() for t in _tensors_in((result, args, kwargs)) if id(t) not in given and t.ndim]
        self._taps.append((self._path, made))
        return result


def _tensors_in(value: Any) -> list[torch.Tensor]:
    parts = Flattener(ClassTable())
    parts.visit(value, "an argument")
    return parts.tensors


@dataclass(frozen=True)
class Variables:
    """What a trace leaves open."""

    axes: Sequence[Axis]
    """The axes of tensors, and the whole numbers that the code may branch on, as it may on sizes."""
    ties: Mapping[Axis, Axis]
    """For each of those that always equalled an earlier one, that one."""
    constants: Constants
    """The value of each number; None where it is an input of the graph."""


class Findings:
    """Filled in by the trace. Not attributes of the traced module, as the exporter puts those back."""

    def __init__(self) -> None:
        self.outcome = Outcome((), (), (), ())
        self.taps: list[tuple[str, int]] = []
        """For each call of a module to cut at: its path and its number of tensors."""
        self.observation = Observation()


class FlatModule(torch.nn.Module):
    """Returns the outcome's tensors, then the taps, then the flag that the graph's own checks fill in."""

    def __init__(
        self,
        module: torch.nn.Module,
        signature: Node,
        variables: Variables,
        classes: ClassTable,
        cut_at: Mapping[str, torch.nn.Module] | None,
        findings: Findings,
    ) -> None:
        """Wraps `module` for calls of this `signature`. Tracing the wrapper fills in `findings`.

        With `cut_at`, the tensors that those modules make are returned too, and writes to the arguments are not.
        """
        super().__init__()
        self.model = module
        binder = Binder(signature_of(module.forward))

        def call(inputs: Sequence[Any]) -> list[torch.Tensor]:
            tensors, numbers = _unpack(signature, variables, inputs)
            arguments = rebuild_call(signature, tensors, numbers, classes)

            def run() -> Any:
                with findings.observation.watching_errors():
                    return binder.call(module.forward, arguments)

            if cut_at is None:
                findings.outcome, outputs = _with_writes(run, arguments, classes)
                return outputs
            return _with_taps(run, tensors, cut_at, classes, findings)

        self._call = call

    def forward(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        outputs = [tensor if tensor.ndim else tensor.reshape(1) for tensor in self._call(inputs)]
        checks_hold = torch.ones(inputs[0].shape[0], dtype=torch.bool, device=inputs[0].device)
        return tuple(tensor.clone() for tensor in (*outputs, checks_hold))


def _unpack(signature: Node, variables: Variables, inputs: Sequence[Any]) -> tuple[list[torch.Tensor], list[Any]]:
    given, tensors = iter(inputs), []
    for dtype, device, rank in signature[1]:
        if isinstance(rank, tuple):
            tensors.append(torch.empty(rank, dtype=getattr(torch, dtype), device=device))
        else:
            tensors.append(next(given) if rank else next(given).reshape(()))
    numbers = [next(given) if constant is None else constant for constant in variables.constants]
    numbers = [number.item() if isinstance(number, torch.Tensor) else number for number in numbers]
    sizes = [*(tensor.shape for tensor in tensors), numbers]
    for (place, axis), (other_place, other_axis) in variables.ties.items():
        assume_equal(sizes[place][axis], sizes[other_place][other_axis])
    return [tensor.clone() for tensor in tensors], numbers  # Copies, as the module may write to them.


def _with_taps(
    run: Callable[[], Any],
    given: Sequence[torch.Tensor],
    cut_at: Mapping[str, torch.nn.Module],
    classes: ClassTable,
    findings: Findings,
) -> list[torch.Tensor]:
    """Runs the call, and returns the result's tensors, then those that each call of a module in `cut_at` made.

    The outcome, and the number of tensors of each such call, go into `findings`.
    """
    taps: list[tuple[str, list[torch.Tensor]]] = []
    inside: list[str] = []
    with installed([_Tap(member, path, taps, inside) for path, member in cut_at.items()]):
        result = run()
    # An ensemble's caller never sees its arguments again, so only the result counts.
    after = _OutputFlattener(classes)
    after.tensors += given
    structure = after.visit(result, "result")
    outputs = after.tensors[len(given) :]
    findings.taps = [(path, len(made)) for path, made in taps]
    findings.outcome = Outcome(_describe(outputs), structure, (), ())
    return outputs + [tensor for _, made in taps for tensor in made]


def _with_writes(
    run: Callable[[], Any], arguments: Mapping[str, Any], classes: ClassTable
) -> tuple[Outcome, list[torch.Tensor]]:
    """Runs the call, and returns its `Outcome` and the graph's outputs, with what it wrote to its arguments."""
    before, parts = Flattener(classes), _OutputFlattener(classes)
    for name, value in arguments.items():
        before.visit(value, name)
    parts.adopt(before)
    given = list(parts.tensors)
    objects = list(zip(parts.objects, parts.object_paths, strict=True))
    versions = [version_of(tensor) for tensor in given]
    contents = [parts.visit_content(*pair) for pair in objects]
    result = run()
    rewritten = [(index, parts.visit_content(*pair)) for index, pair in enumerate(objects)]
    overwritten = [
        (index, parts.visit(tensor.clone(), "")[1])
        for index, tensor in enumerate(given)
        if version_of(tensor) != versions[index]
    ]
    structure = parts.visit(result, "result")
    outputs = parts.tensors[len(given) :]
    changed = tuple((index, content) for index, content in rewritten if content != contents[index])
    return Outcome(_describe(outputs), structure, changed, tuple(overwritten)), outputs


def _describe(outputs: Sequence[torch.Tensor]) -> tuple[tuple[str, int, str], ...]:
    return tuple((output_name(index), tensor.ndim, str(tensor.device)) for index, tensor in enumerate(outputs))
