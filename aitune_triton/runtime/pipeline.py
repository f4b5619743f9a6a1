"""One served call: `postprocess(model, run(model, **preprocess(model, **request)))`, less the steps left out."""

import functools
import inspect
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .specs import Interface
from .values.calls import Binder
from .values.class_names import ClassTable
from .values.discovery import FoundModule, find_modules
from .values.leaves import result_arrays, to_arguments
from .values.wire import Arrays

STEPS = ("preprocess", "run", "postprocess")


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class WithoutModel:
    """A step made of a function that does not take the model, as it holds it already."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Pipeline:
    def __init__(self, model: Any, steps: Mapping[str, Callable[..., Any]], classes: ClassTable | None = None) -> None:
        self.model = model
        self.steps = steps
        self.classes = classes or ClassTable()
        self.run_binder = Binder(self.signature_of("run"))
        self.binder = Binder(self.signature_of("preprocess")) if "preprocess" in steps else self.run_binder

    @functools.cached_property
    def modules(self) -> Mapping[str, FoundModule]:
        return find_modules(self.model)

    def find_modules_again(self) -> None:
        """A model may make modules on its first call."""
        self.modules = find_modules(self.model)

    def function(self, step: str) -> Callable[..., Any]:
        if isinstance(function := self.steps.get(step), WithoutModel):
            return function.function
        return functools.partial(function, self.model) if function else self.model

    def signature_of(self, step: str) -> inspect.Signature:
        function = self.function(step)
        if isinstance(function, torch.nn.Module) and type(function).__call__ is torch.nn.Module.__call__:
            function = function.forward
        return inspect.signature(function)

    def arguments(self, request: Arrays, interface: Interface) -> dict[str, Any]:
        return to_arguments(request, interface.inputs, interface.parameters, self.classes)

    def preprocess(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if "preprocess" not in self.steps:
            return arguments
        inputs = self.binder.call(self.function("preprocess"), arguments)
        if not isinstance(inputs, Mapping):
            raise TypeError(f"preprocess() must return a dict of keyword arguments, not a {type(inputs).__name__}")
        return inputs

    def run(self, inputs: Mapping[str, Any]) -> Any:
        return self.run_binder.call(self.function("run"), inputs)

    def postprocess(self, result: Any) -> Any:
        return self.function("postprocess")(result) if "postprocess" in self.steps else result

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        with torch.no_grad():
            return self.postprocess(self.run(self.preprocess(arguments)))

    def answer(self, request: Arrays, interface: Interface, seed: int | None = None) -> Arrays:
        arguments = self.arguments(request, interface)
        if seed is not None:
            seed_everything(seed)
        return result_arrays(self(arguments), interface.outputs)
