"""Presents a live object to the stages as a loaded `model.py` would be, and leaves it as it was found."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..capture.loading.model_file import make_pipeline, put_in_eval_mode
from ..capture.loading.samples import each_sample
from ..records.user_model import UserModel
from ..runtime.full_precision import keeping_precision
from ..runtime.graphs.stand_in import ForwardStandIn
from ..runtime.pipeline import WithoutModel
from ..runtime.values.discovery import find_modules
from ..runtime.values.signatures import signature_of

Function = Callable[..., Any]


@contextlib.contextmanager
def as_user_model(obj: Any, dataset: Iterable[Any], steps: Mapping[str, Function | None]) -> Iterator[UserModel]:
    """Yields an object as a loaded model, untuned and in eval mode. Its modes and the random state are put back."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for found in find_modules(obj).values():
            stack.callback(setattr, found.module, "training", found.module.training)
            if isinstance(stand_in := found.module.forward, ForwardStandIn):
                stand_in.remove()
                stack.callback(stand_in.install)
        stack.enter_context(keeping_precision(obj))
        pipeline = make_pipeline(obj, {name: as_step(function) for name, function in steps.items() if function})
        yield UserModel(pipeline, each_sample(dataset), notes=put_in_eval_mode(obj))


def as_step(function: Function) -> Function:
    """Makes a function a step of a pipeline. It is given the object if its first parameter is named `model`."""
    return function if next(iter(signature_of(function).parameters), None) == "model" else WithoutModel(function)
