"""Treats all of `run` as one module, so that it is recorded, traced, checked and served like any other."""

import functools
from typing import Any

import torch

from ..pipeline import Pipeline

WHOLE_RUN = "(all of run)"
"""Its path."""


class RunStep(torch.nn.Module):
    """Its `forward` is `run`, and its children are the model's outermost modules."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(f.module for f in pipeline.modules.values() if f.parent is None)
        function = pipeline.function("run")

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        functools.update_wrapper(forward, function, assigned=(), updated=())
        vars(forward)["__signature__"] = pipeline.signature_of("run")
        self.forward = forward


def through_run_step(pipeline: Pipeline) -> tuple[Pipeline, RunStep]:
    step = RunStep(pipeline)

    def run(*args: Any, **kwargs: Any) -> Any:
        return step(*args[1:], **kwargs)

    rerouted = Pipeline(pipeline.model, {**pipeline.steps, "run": run}, pipeline.classes)
    rerouted.binder, rerouted.run_binder = pipeline.binder, pipeline.run_binder
    rerouted.reset = pipeline.reset
    return rerouted, step
