"""Holds calls to a graph's contract, and turns the graph's outputs back into what the module would have done."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..specs import Contract
from ..values.refusal import RefusedError
from ..values.tree import Builder, Flattener
from .cache_outputs import cache_outputs_of
from .finite import is_known, names_not_finite, note_as_finite, read_flags
from .tensors import Runner as Runner
from .tensors import Tensors as Tensors
from .tensors import as_numpy

Sizes = Sequence[Sequence[Any]]
"""The shape of each tensor of a call, then its numbers."""

CHECKS_HOLD = "in_range"
"""The output that says, row by row, whether the graph's own checks held."""

_FEW_VALUES = 512


class UnprovenError(RefusedError):
    """The graph was not proven for this call. The glue then uses PyTorch; an ensemble refuses."""


def sizes_of(call: Flattener) -> Sizes:
    return [*(tensor.shape for tensor in call.tensors), call.numbers]


def chain(runners: Sequence[Runner]) -> Runner:
    def run(feed: Tensors) -> Tensors:
        made: Tensors = {}
        for runner in runners:
            made |= runner(feed | made)
        return made

    return runners[0] if len(runners) == 1 else run


@functools.cache  # A new string would be hashed anew, for each tensor of a cache at each step.
def input_name(path: str) -> str:
    return f"input.{path}"


def output_name(index: int) -> str:
    return f"output.{index}"


def describe_condition(condition: str, tensor_names: Sequence[str], number_names: Sequence[str]) -> str:
    for index, name in enumerate(number_names):
        condition = condition.replace(f"shape[{len(tensor_names)}][{index}]", name)
    for index, name in enumerate(tensor_names):
        condition = condition.replace(f"shape[{index}][", f"{name}.shape[")
    return condition


@functools.cache
def compile_condition(condition: str) -> Callable[[Sizes], bool]:
    check: Callable[[Sizes], bool] = eval(f"lambda shape: {condition}", {"math": math, "torch": torch})

    def holds(sizes: Sizes) -> bool:
        try:
            return check(sizes)
        except ZeroDivisionError:  # The traced code divided by a size that is 0 here.
            return False

    return holds


class Guard:
    """Lets through only the calls within one contract."""

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        ranges = enumerate((*contract.ranges, contract.number_ranges))
        limits = [f"{low} <= shape[{n}][{i}] <= {high}" for n, axes in ranges for i, (low, high) in enumerate(axes)]
        # One expression, as a cache brings hundreds of these to every call.
        self.takes = compile_condition(" and ".join(f"({text})" for text in ("True", *limits, *contract.conditions)))

    @functools.cached_property
    def _finite_outputs(self) -> list[str]:
        return [name for name, _, _ in self.contract.outcome.outputs if name not in self.contract.may_be_infinite]

    @functools.cached_property
    def _finite_cache(self) -> set[str]:
        """The outputs that come back as inputs, and need no second check then."""
        return cache_outputs_of(self.contract).intersection(self._finite_outputs)

    def why_not_taken(self, sizes: Sizes) -> str:
        contract = self.contract
        for name, shape, ranges in zip(contract.tensor_names, sizes, contract.ranges, strict=False):
            for axis, (low, high) in enumerate(ranges):
                if not low <= shape[axis] <= high:
                    return f"axis {axis} of {name!r} has size {shape[axis]}; the limits are {low} to {high}"
        for name, number, (least, most) in zip(contract.number_names, sizes[-1], contract.number_ranges, strict=True):
            if not least <= number <= most:
                return f"{name!r} is {number}; the limits are {least} to {most}"
        broken = next(text for text in contract.conditions if not compile_condition(text)(sizes))
        return f"the sizes must satisfy {describe_condition(broken, contract.tensor_names, contract.number_names)}"

    def takes_feed(self, feed: Tensors) -> bool:
        """Tells whether the contract holds for the sizes of a graph's inputs."""
        return self.takes(self.sizes_of_feed(feed))

    def sizes_of_feed(self, feed: Tensors) -> Sizes:
        contract = self.contract
        shapes = [feed[input_name(name)].shape for name in contract.tensor_names]
        pairs = zip(contract.number_names, contract.constants, strict=True)
        numbers = [feed[input_name(name)].item() if constant is None else constant for name, constant in pairs]
        return [*shapes, numbers]

    def is_within_proven(self, call: Flattener) -> bool:
        pairs = zip(call.tensors, self.contract.proven, strict=True)
        return all(low <= n <= high for t, axes in pairs for n, (low, high) in zip(t.shape, axes, strict=True))

    def feed(self, call: Flattener) -> Tensors:
        """Checks a call of this contract's signature, and returns the graph's inputs."""
        if not self.takes(sizes := sizes_of(call)):
            raise UnprovenError(self.why_not_taken(sizes))
        return self.feed_of_taken(call)

    def feed_of_taken(self, call: Flattener) -> Tensors:
        """Checks the values of a call whose sizes it takes, and returns the graph's inputs."""
        contract = self.contract
        for index, limit in contract.index_limits:
            if not call.tensors[index].is_cpu:  # It would take a wait, so there the graph checks this itself.
                continue
            least, most = extremes(call.tensors[index])
            if least < 0 or most >= limit:
                raise UnprovenError(f"the values of {contract.tensor_names[index]!r} must be from 0 to {limit - 1}")
        feed = graph_inputs(contract, call.tensors, call.numbers)
        for name in names_not_finite(feed):
            if name not in contract.may_be_infinite or feed[name].isnan().any():
                raise UnprovenError(f"{name.removeprefix(input_name(''))!r} must be finite, but holds NaN or inf")
        return feed

    def finish(self, call: Flattener, outputs: Tensors) -> Any:
        """Checks the graph's outputs, writes back what the module changes in its arguments, and returns its result."""
        contract, outcome = self.contract, self.contract.outcome
        checked = {name: outputs[name] for name in self._finite_outputs if not is_known(outputs[name])}
        if not read_flags([outputs[CHECKS_HOLD]] if contract.value_checks else [], checked.values()):
            raise UnprovenError(", or ".join(contract.value_checks))
        if names_not_finite(checked):
            raise UnprovenError(f"the values of {list(contract.tensor_names)} lead to NaN or inf, as no sample did")
        for name in self._finite_cache.intersection(checked):
            note_as_finite(outputs[name])
        tensors = list(call.tensors)
        for name, rank, device in outcome.outputs:
            tensor = outputs[name] if rank else outputs[name].reshape(())
            tensors.append(tensor if device == "cpu" and tensor.is_cpu else tensor.to(device))
        for target, source in outcome.overwritten_tensors:
            tensors[target].copy_(tensors[source])
        builder = Builder(call.classes, tensors, (), call.objects)
        for index, content in outcome.rewritten_objects:
            builder.fill(call.objects[index], content)
        return builder.build(outcome.result)


def extremes(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.is_cpu and tensor.numel() <= _FEW_VALUES:
        values = as_numpy(tensor).ravel().tolist()
        return min(values), max(values)
    least, most = torch.stack(tensor.aminmax()).tolist()
    return least, most


def graph_inputs(contract: Contract, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> Tensors:
    feed = {
        input_name(name): tensor if tensor.ndim else tensor.reshape(1)
        for name, tensor in zip(contract.tensor_names, tensors, strict=True)
    }
    for name, number, constant in zip(contract.number_names, numbers, contract.constants, strict=True):
        if constant is None:
            feed[input_name(name)] = number_tensor(number)
    return feed


def number_tensor(number: float) -> torch.Tensor:
    return torch.tensor([number], dtype=torch.int64 if isinstance(number, int) else torch.float64)
