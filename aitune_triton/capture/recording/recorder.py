"""Records the calls of modules: copied before the call, bounded in number, and kept on disk."""

import collections
import functools
import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ...errors import user_code
from ...records.capture import CallGroup, RecordedCall, Recording
from ...records.stored_calls import SEED, EntryCall
from ...runtime.full_precision import inputs_in_fp32
from ...runtime.graphs.guard import Sizes
from ...runtime.graphs.index_guard import guarding_probes
from ...runtime.graphs.proxy import unusual_mode
from ...runtime.graphs.run_step import WHOLE_RUN
from ...runtime.graphs.stand_in import ForwardStandIn
from ...runtime.onnx_module import OnnxModule
from ...runtime.pipeline import Pipeline
from ...runtime.specs import Interface, Node
from ...runtime.state.snapshot import Snapshot
from ...runtime.values.calls import FlatCall, flatten_call, rebuild_call, unread_arguments
from ...runtime.values.class_names import ClassTable
from ...runtime.values.tree import NotFlattenableError
from ...runtime.values.unread import ArgumentReadError, leaving_unread
from ...runtime.values.wire import count_rows
from ..extremes import Extremes
from ..observing import observe
from ..survey.statelessness import random_state
from .module_states import ChangingStateError, ModuleState, ModuleStates, hook_set_up

_MAX_GROUPS = 32
_STATE_CHECKS_PER_REQUEST = 3


@dataclass
class _Draft:
    """A call of the present request. Most are outdone by a later one, and never reach the disk."""

    tensors: list[torch.Tensor]
    call: RecordedCall
    is_first: bool
    state: ModuleState


@dataclass
class _Group:
    """The calls of one signature, so far."""

    tensor_names: tuple[str, ...]
    number_names: tuple[str, ...]
    extremes: Extremes[_Draft] = field(default_factory=Extremes)
    drafts: list[_Draft] = field(default_factory=list)
    count_in_request: int = 0
    states: set[ModuleState] = field(default_factory=set)


class Recorder(ForwardStandIn):
    """Keeps the first call of each request, and those that are extreme in some size or number."""

    def __init__(
        self,
        module: torch.nn.Module,
        path: str,
        classes: ClassTable,
        folder: Path,
        seeded: bool,
        follows_settings: bool = False,
    ) -> None:
        """Prepares to record a module. With `follows_settings`, callers may switch it between a few states."""
        super().__init__(module)
        self._path = path
        self._classes = classes
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._seeded = seeded
        self._groups: dict[Node, _Group] = {}
        self._skipped: dict[str, None] = {}
        self._obstacle = _hook_inside(module) or _more_than_tensors(module)
        self._states = ModuleStates(module, follows_settings)
        self._state = self._states.usual
        self._calls_by_state: collections.Counter[ModuleState] = collections.Counter()
        self._request = EntryCall({}, {}, "a recorded call", typical=True)
        self._skips_module = False
        self._calls = self._calls_in_request = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        self._calls_in_request += 1
        self._check_state(is_before_call=True)
        flat = None if self._obstacle else self._flatten(args, kwargs)
        draft = flat and self._draft(flat)
        drawn_before = random_state() if self._seeded else None
        result = None if self._skips_module else self.original(*args, **kwargs)
        if self._seeded and random_state() != drawn_before:
            self._obstacle = "it draws random numbers"
        self._check_state(is_before_call=False)
        if flat and draft:
            group = self._groups[flat.signature]
            group.extremes.offer(draft, _measures(draft.call.sizes, draft.call.is_beyond))
            group.drafts.append(draft)
            self._prune(group)
        return result

    @property
    def was_called(self) -> bool:
        return self._calls > 0

    def begin_request(self, request: EntryCall, skips_module: bool) -> None:
        """Says which request the next calls belong to, and whether the module itself need not run."""
        self._request, self._skips_module = request, skips_module

    def end_request(self) -> None:
        """Writes the request's kept calls to disk."""
        self._calls_in_request = 0
        for group in self._groups.values():
            for draft in (draft for draft in group.drafts if not draft.call.file.exists()):
                torch.save(draft.tensors, draft.call.file)
                draft.tensors = []
                draft.call = replace(draft.call, weight=group.count_in_request if draft.is_first else 0)
            group.count_in_request = 0

    def forget_ordinary_calls(self, keep: int) -> None:
        """Keeps only the first `keep` calls and the extreme ones, for a caller with any number of requests."""
        for group in self._groups.values():
            for draft in group.drafts[keep:]:
                draft.is_first = False
            self._prune(group)

    def recording(self) -> Recording:
        """Returns the kept calls. Each state gets all that it can answer, as it may have met only a few sizes."""
        groups = []
        for state, _ in self._calls_by_state.most_common():
            for signature, group in self._groups.items():
                if state in group.states:
                    groups += self._group_in(state, signature, group)
        obstacle = self._obstacle or (None if groups else next(iter(self._skipped), "it was not called"))
        return Recording(self.module, self._path, tuple(groups), obstacle, tuple(self._skipped))

    def _group_in(self, state: ModuleState, signature: Node, group: _Group) -> list[CallGroup]:
        empty = CallGroup(signature, group.tensor_names, group.number_names, ())
        if self._states.must_be_entered:
            empty = replace(empty, enter_state=state.enter)
        calls = []
        for draft in group.drafts:
            is_tried = not self._obstacle and (draft.state is not state or unread_arguments(signature))
            reason = self._why_not_replayed(empty, draft.call) if is_tried else None
            if reason is None:
                calls.append(draft.call)
            elif draft.state is state:
                self._skipped[reason] = None
        return [replace(empty, calls=tuple(calls))] if calls else []

    def _why_not_replayed(self, group: CallGroup, call: RecordedCall) -> str | None:
        """Makes a call again, with stand-ins for any arguments that were not copied."""
        names = " or ".join(repr(name) for name, _ in sorted(unread_arguments(group.signature)))
        arguments = rebuild_call(group.signature, call.tensors(), call.numbers, self._classes)
        group.enter_state()
        before, reason = Snapshot(self.module, {}), None
        try:
            with torch.no_grad(), guarding_probes(), leaving_unread(arguments):
                self.binder.call(self.original, arguments)
        except ArgumentReadError as error:
            reason = str(error)
        except Exception:  # The same call went through with the real arguments, in its own state.
            reason = f"it needs its argument {names}, which cannot be copied into a graph"
        changes = before.changes()
        before.restore()
        if changes.keys() - hook_set_up(changes):
            return reason or f"it keeps its argument {names}, which cannot be copied into a graph"
        return reason

    def _check_state(self, is_before_call: bool) -> None:
        if self._obstacle or self._calls_in_request > _STATE_CHECKS_PER_REQUEST:
            return
        try:
            if is_before_call:
                self._state = self._states.before_call()
                self._obstacle = _hook_inside(self.module) if self._state.settings else None
            else:
                self._states.after_call(self._state)
        except ChangingStateError as error:
            self._obstacle = str(error)

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> FlatCall | None:
        try:
            flat = flatten_call(self.binder.canonical(args, kwargs), self._classes)
        except NotFlattenableError as error:
            self._skipped[f"its argument {error}"] = None
            return None
        if reason := unusual_mode(next((tensor.device.type for tensor in flat.parts.tensors), "cpu")):
            self._skipped[reason] = None
        elif flat.signature not in self._groups and len(self._groups) == _MAX_GROUPS:
            self._skipped[f"its calls have more than {_MAX_GROUPS} structures"] = None
        elif not any(tensor.is_floating_point() and tensor.isnan().any() for tensor in flat.parts.tensors):
            return flat
        return None

    def _draft(self, flat: FlatCall) -> _Draft | None:
        """Copies a call if it is the first of its request or extreme in some size. Otherwise returns None."""
        parts, request = flat.parts, self._request
        group = self._groups.setdefault(flat.signature, _Group(tuple(parts.tensor_paths), tuple(parts.number_paths)))
        group.count_in_request += 1
        group.states.add(self._state)
        self._calls_by_state[self._state] += 1 if request.typical else 0
        shapes = tuple(tuple(tensor.shape) for tensor in parts.tensors)
        is_first = group.count_in_request == 1
        if not is_first and not group.extremes.is_extreme(_measures((*shapes, parts.numbers), request.is_beyond)):
            return None
        call = RecordedCall(
            file=self._folder / f"{self._calls}.pt",
            shapes=shapes,
            numbers=tuple(parts.numbers),
            entry_rows=count_rows(request.request),
            must_answer=request.must_answer,
            typical=request.typical,
            origin=request.origin,
            weight=0,
            is_beyond=request.is_beyond,
        )
        tensors = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in parts.tensors]
        return _Draft(tensors, call, is_first, self._state)

    def _prune(self, group: _Group) -> None:
        extreme = set(map(id, group.extremes.items()))
        for draft in (draft for draft in group.drafts if not draft.is_first and id(draft) not in extreme):
            draft.call.file.unlink(missing_ok=True)
        group.drafts = [draft for draft in group.drafts if draft.is_first or id(draft) in extreme]


def _measures(sizes: Sizes, is_beyond: bool) -> Iterator[tuple[Hashable, float]]:
    """Yields a call's sizes. Those within the samples' range count apart, for the graphs that take only that range."""
    return (((is_beyond, n, axis), size) for n, shape in enumerate(sizes) for axis, size in enumerate(shape))


def _hook_inside(module: torch.nn.Module) -> str | None:
    for name, member in module.named_modules():
        hooks = (*member._forward_hooks.values(), *member._forward_pre_hooks.values())
        if name and any(hook is not inputs_in_fp32 for hook in hooks):
            return f"{name!r} inside it has a forward hook, which a graph would not run"
    return None


def _more_than_tensors(module: torch.nn.Module) -> str | None:
    if isinstance(module, OnnxModule) and not module.has_only_tensors:
        return "its file takes or gives text or maps, so ONNX Runtime runs it inside the Python model"
    return None


def record_modules(
    pipeline: Pipeline,
    modules: Mapping[str, torch.nn.Module],
    interface: Interface,
    calls: Sequence[EntryCall],
    folder: Path,
) -> list[Recording]:
    """Runs the requests, and returns the recorded calls of each module."""
    pipeline.reset()
    recorders = [
        Recorder(module, path, pipeline.classes, folder, interface.seeded, follows_settings=True)
        for path, module in modules.items()
    ]
    # The survey has seen all that `run` changes, so only its arguments are new.
    skips_run = WHOLE_RUN in modules and not interface.seeded

    def run(call: EntryCall) -> None:
        with torch.no_grad(), user_code(f"on {call.origin}"):
            if skips_run:
                pipeline.run(pipeline.preprocess(pipeline.seeded_arguments(call.request, interface, None)))
            else:
                pipeline.answer(call.request, interface, SEED)

    for call in calls:
        for recorder in recorders:
            recorder.begin_request(call, skips_run)
        observe(recorders, functools.partial(run, call))
        for recorder in recorders:
            recorder.end_request()
    return [recorder.recording() for recorder in recorders]
