"""Treats all of `run` as one module, so that an ensemble is recorded, traced and checked like any other."""

import functools
from typing import Any

import torch

from ..results.capture import Survey
from ..runtime.discovery import find_modules
from ..runtime.pipeline import Pipeline


class RunStep(torch.nn.Module):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(f.module for f in find_modules(pipeline.model).values() if f.parent is None)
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
    return rerouted, step


def why_no_ensemble(survey: Survey, is_required: bool) -> str | None:
    """What rules an ensemble out before anything is traced."""
    interface = survey.interface
    if interface.seeded:
        return "the code draws random numbers"
    if survey.kept_values:
        return f"a call changes {survey.kept_values[0]!r}, and the steps of an ensemble share no memory"
    if both := {field.name for field in interface.inputs} & {field.name for field in interface.outputs}:
        return f"{min(both)!r} names an input and an output, which an ensemble cannot tell apart"
    for field in () if is_required else interface.inputs:
        if field.optional or field.kind == "number":
            kind = "optional" if field.optional else "a number"
            return f"input {field.name!r} is {kind}, and an ensemble could serve only the cases that were recorded"
    return None
