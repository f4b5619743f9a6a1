"""Finds the state that a module keeps on itself during a sequence, and the batch axis of each of its tensors."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...errors import user_code
from ...records.survey import Survey
from ...runtime.graphs.stand_in import ForwardStandIn, installed
from ...runtime.graphs.stateful_step import StatefulStep
from ...runtime.pipeline import Pipeline
from ...runtime.specs import SEED, Adapter
from ...runtime.state.snapshot import Snapshot
from ..observing import observe

logger = logging.getLogger(__name__)

_MAX_CHOICES_OF_AXES = 64
Call = dict[str, Mapping[str, Any]]
"""The `arguments` and the `state` of one call."""


class StatefulSteps(contextlib.ExitStack):
    """Puts steps in the place of the modules that need one, until the end of its `with` block."""

    def __init__(self, pipeline: Pipeline, survey: Survey) -> None:
        super().__init__()
        self.adapters: dict[str, Adapter] = {}
        self._pipeline = pipeline
        self._survey = survey

    def in_place_of(self, modules: Mapping[str, torch.nn.Module]) -> Mapping[str, torch.nn.Module]:
        """Returns what to tune for each of these modules: itself, or its step."""
        if not self._survey.interface.has_sequences:
            return modules
        return {path: self._adapted(path, module) for path, module in modules.items()}

    def _adapted(self, path: str, module: torch.nn.Module) -> torch.nn.Module:
        self._pipeline.reset()
        if (adapter := find_adapter(module, self._run_samples)) is None:
            return module
        self.adapters[path] = adapter
        step = StatefulStep(module, adapter)
        self.enter_context(installed([step.stand_in]))
        return step

    def _run_samples(self) -> None:
        for call in (call for call in self._survey.calls if call.is_sample):
            with user_code(f"on {call.origin}"):
                self._pipeline.answer(call.request, self._survey.interface, SEED)


def find_adapter(module: torch.nn.Module, run_samples: Callable[[], object]) -> Adapter | None:
    """Finds the state that a newly loaded module keeps, and its batch axes. Returns None if it needs no adapter."""
    watcher = _StateWatcher(module)
    observe([watcher], run_samples)
    state = tuple(sorted({_attribute_at(module, path) for path in watcher.changed_paths} - {""}))
    keeper = _CallKeeper(StatefulStep(module, Adapter(state)))
    observe([keeper], run_samples)
    axes = _batch_axes(keeper.step, keeper.last_call) if keeper.last_call else {}
    return Adapter(state, axes) if state or axes else None


class _StateWatcher(ForwardStandIn):
    """Notes what differs from the newly loaded module, before and after each call."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._fresh = Snapshot(module, {})
        self.changed_paths: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.changed_paths.update(self._fresh.changes())
        result = self.original(*args, **kwargs)
        self.changed_paths.update(self._fresh.changes())
        return result


class _CallKeeper(ForwardStandIn):
    """Keeps a copy of the last call, whose state is filled in where that of the first may be None."""

    def __init__(self, step: StatefulStep) -> None:
        super().__init__(step.module)
        self.step = step
        self.last_call: Call | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(TypeError):  # What cannot be copied cannot go into a graph either.
            call = {"arguments": self.binder.canonical(args, kwargs), "state": self.step.read_state()}
            self.last_call = copy.deepcopy(call)  # type: ignore[assignment]
        return self.original(*args, **kwargs)


def _attribute_at(module: torch.nn.Module, path: str) -> str:
    """Cuts a path after the first name that is no child module. Gives "" for a weight, or for a module itself."""
    names = path.split(".")
    for count, name in enumerate(names, 1):
        child = module._modules.get(name)
        if child is None:
            return "" if name in module._parameters or name.startswith("_forward") else ".".join(names[:count])
        module = child
    return ""


def _batch_axes(step: StatefulStep, call: Call) -> dict[str, int]:
    """Tries the axes of size 1, until two calls stacked along them give the two results. Axis 0 is left out."""
    given = {path: tensor for name, value in call.items() for path, tensor in _tensors_in(value, name)}
    choices = [[axis for axis, size in enumerate(tensor.shape) if size == 1] or [0] for tensor in given.values()]
    other = {path: tensor * 0.5 + 0.1 if tensor.is_floating_point() else tensor for path, tensor in given.items()}
    singles = [_outputs(step, call, tensors) for tensors in (given, other)]
    # The tensors of a state mostly agree, so those choices come first.
    uniform = [tuple(axis if axis in own else own[0] for own in choices) for axis in range(3)]
    for axes in itertools.islice(itertools.chain(uniform, itertools.product(*choices)), _MAX_CHOICES_OF_AXES):
        found = dict(zip(given, axes, strict=True))
        stacked = {p: torch.cat([t, other[p]], found[p]) if t.ndim else t for p, t in given.items()}
        if output_axes := _axes_that_split(_outputs(step, call, stacked), *singles):
            return {path: axis for path, axis in (output_axes | found).items() if axis}
    return {}


def _axes_that_split(both: Mapping[str, torch.Tensor], *singles: Mapping[str, torch.Tensor]) -> dict[str, int] | None:
    """Returns the axis along which each output of a stacked call is the two single calls', or None."""
    if not both or any(both.keys() != single.keys() for single in singles):
        return None
    axes = {}
    for path, tensor in both.items():
        parts = [single[path] for single in singles]
        doubled = [
            axis for axis, sizes in enumerate(zip(tensor.shape, parts[0].shape, strict=False)) if sizes == (2, 1)
        ]
        expected = torch.cat(parts, doubled[0]) if len(doubled) == 1 and parts[0].shape == parts[1].shape else None
        if expected is None or expected.shape != tensor.shape or not torch.allclose(expected, tensor, 1e-3, 1e-4):
            return None
        axes[path] = doubled[0]
    return axes


def _outputs(step: StatefulStep, call: Call, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Makes the call with other tensors. Returns those of its result and its new state, or none if it fails."""

    def replaced(value: Any, path: str) -> Any:
        if type(value) is tuple:
            return tuple(replaced(item, f"{path}.{place}") for place, item in enumerate(value))
        return tensors[path].clone() if path in tensors else copy.deepcopy(value)

    parts = [{name: replaced(item, f"{part}.{name}") for name, item in call[part].items()} for part in call]
    try:
        with torch.no_grad():
            result, state = step.forward(*parts)
    except Exception as error:  # The model's own objection to a call that no request made.
        logger.debug("PyTorch does not take a made-up batch: %r", error)
        return {}
    return dict([*_tensors_in(result, "result"), *_tensors_in(state, "state")])


def _tensors_in(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors whose axes a step can move."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif type(value) is tuple or path in ("arguments", "state"):
        for key, item in enumerate(value) if type(value) is tuple else value.items():
            yield from _tensors_in(item, f"{path}.{key}")
