"""Holds calls to a graph's contract, and turns the graph's outputs back into what the module would have done."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .refusal import RefusedError
from .specs import Contract
from .tree import Builder, Flattener

Tensors = dict[str, torch.Tensor]
Runner = Callable[[Tensors], Tensors]
"""Runs a graph. It takes the inputs that it needs from those offered."""


class UnprovenError(RefusedError):
    """The graph was not proven for this call. The glue then uses PyTorch; an ensemble refuses."""


def input_name(path: str) -> str:
    return f"input.{path}"


def compile_condition(condition: str) -> Callable[[Sequence[Sequence[int]]], bool]:
    check: Callable[[Sequence[Sequence[int]]], bool] = eval(f"lambda shape: {condition}", {"math": math, "torch": torch})
    return check


class Gate:
    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        self._conditions = [(text, compile_condition(text)) for text in contract.conditions]

    def check_sizes(self, shapes: Sequence[Sequence[int]], numbers: Sequence[float]) -> None:
        contract = self.contract
        for name, shape, ranges in zip(contract.tensor_names, shapes, contract.ranges, strict=True):
            for axis, (low, high) in enumerate(ranges):
                if not low <= shape[axis] <= high:
                    raise UnprovenError(f"axis {axis} of {name!r} has size {shape[axis]}; the limits are {low} to {high}")
        for text, holds in self._conditions:
            if not holds(shapes):
                for index, name in enumerate(contract.tensor_names):
                    text = text.replace(f"shape[{index}]", f"{name}.shape")
                raise UnprovenError(f"the sizes must satisfy {text}")
        for name, number, (least, most) in zip(contract.number_names, numbers, contract.number_ranges, strict=True):
            if not least <= number <= most:
                raise UnprovenError(f"{name!r} is {number}; the limits are {least} to {most}")

    def feed(self, call: Flattener) -> Tensors:
        """The graph's inputs for a call of this contract's signature."""
        contract = self.contract
        self.check_sizes([tensor.shape for tensor in call.tensors], call.numbers)
        for index, limit in contract.index_limits:
            least, most = torch.aminmax(call.tensors[index])
            if least < 0 or most >= limit:
                raise UnprovenError(f"the values of {contract.tensor_names[index]!r} must be from 0 to {limit - 1}")
        feed = graph_inputs(contract, call.tensors, call.numbers)
        self._check_finite(feed)
        return feed

    def finish(self, call: Flattener, outputs: Tensors) -> Any:
        """Write back what the module changes in its arguments, and return its result."""
        self._check_finite(outputs)
        outcome = self.contract.outcome
        tensors = list(call.tensors)
        for name, rank, device in outcome.outputs:
            tensors.append((outputs[name] if rank else outputs[name].reshape(())).to(device))
        for target, source in outcome.overwritten_tensors:
            tensors[target].copy_(tensors[source])
        builder = Builder(call.classes, tensors, (), call.objects)
        for index, content in outcome.rewritten_objects:
            builder.fill(call.objects[index], content)
        return builder.build(outcome.result)

    def _check_finite(self, tensors: Mapping[str, torch.Tensor]) -> None:
        # Runtimes differ in how NaN passes through max, relu or sort, and a lower precision can overflow.
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not math.isfinite(tensor.sum()):
                allowed = ~tensor.isnan() if name in self.contract.may_be_infinite else tensor.isfinite()
                if not allowed.all():
                    raise UnprovenError(f"{name.removeprefix(input_name(''))!r} must be finite, but holds NaN or inf")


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
