"""Tells what a model's first call sets up for good, such as a cache, from what it sets for that one request.

The server starts every request from a newly loaded model. Only set-up is kept: it is slow to repeat, and graphs were
traced with it in place.
"""

import types
from collections.abc import Callable, Sequence

import torch

from ...checks.comparison import Compare
from ...records.user_model import UserModel
from ...runtime.specs import SetUp
from ...runtime.state.cells import PLAIN
from ...runtime.state.snapshot import Snapshot
from ...runtime.values.merging import answer_alone
from ...runtime.values.wire import Arrays
from ..recording.module_states import hook_set_up

Answer = Callable[[Arrays], Arrays]
_LATER_CALLS = 3
_MAX_SETTINGS_TRIED = 16
_SETTINGS = (*PLAIN, types.FunctionType, types.BuiltinFunctionType)


def find_set_up(model: UserModel, answer: Answer, requests: Sequence[Arrays], compare: Compare) -> SetUp | None:
    """Returns None if the first call changes nothing. The model is newly loaded, and is left so."""
    fresh = Snapshot(model.pipeline.model, model.namespaces)
    expected, before_modules = _watched_call(answer, requests[0], fresh)
    changes = fresh.changes()
    if not changes:
        return None
    # The server imports globals and classes anew.
    is_in_saved_model = not any(":" in path or "__class__" in path or "__wrapped__" in path for path in changes)
    repeated = _changed_by(answer, requests[:_LATER_CALLS], model)
    settings = {path for path in before_modules if isinstance(changes.get(path, fresh), _SETTINGS)}

    def can_be_undone(paths: set[str]) -> bool:
        """Tells whether a later request is right without these changes.

        A flag that says "this is set up" looks like a setting. Without it the set-up happens again, and shows.
        """
        fresh.restore()
        answer(requests[0])
        fresh.restore(paths)
        changed_again = _changed_by(answer, requests[:1], model)
        return changed_again <= paths | repeated and _gives(answer, requests[0], expected, compare)

    surely_its_own = changes.keys() & repeated | hook_set_up(changes)
    undone = surely_its_own | settings
    if undone and not can_be_undone(undone):
        undone = set()
        for paths in [surely_its_own, *({path} for path in sorted(settings)[:_MAX_SETTINGS_TRIED])]:
            if not paths <= undone and can_be_undone(undone | paths):
                undone |= paths
    fresh.restore()
    return SetUp(tuple(sorted(undone)), is_in_saved_model)


def enter_usual_state(model: UserModel, answer: Answer, request: Arrays, set_up: SetUp | None) -> Snapshot:
    """Takes a newly loaded model to the state in which the server starts each request, and keeps it there."""
    pipeline = model.pipeline
    if set_up:
        fresh = Snapshot(pipeline.model, model.namespaces)
        answer(request)
        fresh.restore(set_up.undone)
        pipeline.find_modules_again()
    usual = Snapshot(pipeline.model, model.namespaces)
    pipeline.reset = usual.restore
    return usual


def _watched_call(answer: Answer, request: Arrays, fresh: Snapshot) -> tuple[Arrays, set[str]]:
    """Returns the answer, and the paths that had changed when the first module was called."""
    seen: list[set[str]] = []

    def look(*_: object) -> None:
        if not seen:
            seen.append(set(fresh.changes()))

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        return answer(request), seen[0] if seen else set()


def _changed_by(answer: Answer, requests: Sequence[Arrays], model: UserModel) -> set[str]:
    """Returns the paths that these requests change from the present state, which is put back after each."""
    present, paths = Snapshot(model.pipeline.model, model.namespaces), set[str]()
    for request in requests:
        answer_alone(request, answer)
        changes = present.changes()
        paths.update(changes.keys() - hook_set_up(changes))
        present.restore()
    return paths


def _gives(answer: Answer, request: Arrays, expected: Arrays, compare: Compare) -> bool:
    actual = answer_alone(request, answer)
    return not (isinstance(actual, Exception) or compare(expected, actual).problem)
