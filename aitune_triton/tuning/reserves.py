"""Tries the backends that are slow to compile, on a module that the others left, and only where they could win."""

import functools
from dataclasses import replace

from ..checks.speed import cpu_seconds, on_one_core, wall_seconds
from ..errors import require_sound_storage
from ..records.capture import Recording
from ..records.tuning import Attempt, Status
from .context import TuningContext
from .goals import Goal
from .module_tuner import ModuleResult, ModuleTuner
from .replay import Replayer

# Checking a call costs about a tenth of this, which is all that compiling a small module gains.
_LEAST_SECONDS = 0.003


def try_reserves(recording: Recording, context: TuningContext, goal: Goal, has_tuned_parts: bool) -> ModuleResult:
    target = context.target
    names = " or ".join(backend.name for backend in target.reserves)
    if reason := _why_hopeless(recording, context, has_tuned_parts):
        return ModuleResult((), [Attempt(recording.path, names, Status.NOT_RUN, reason)], reason)
    own_target = replace(target, backends=target.reserves, reserves=())
    result = ModuleTuner(recording, replace(context, target=own_target), goal).tune()
    for attempt in result.attempts:
        require_sound_storage(attempt.reason)
    # The first export's failure is kept under its own name.
    attempts = [replace(a, candidate=names) if a.candidate == "export" else a for a in result.attempts]
    return replace(result, attempts=attempts)


def _why_hopeless(recording: Recording, context: TuningContext, has_tuned_parts: bool) -> str | None:
    if has_tuned_parts:
        return "its heavy parts are tuned"
    if _usual_seconds(recording, context) < _LEAST_SECONDS:
        return f"a call takes under {_LEAST_SECONDS * 1e3:g} ms in PyTorch, too little to gain from compiling it"
    return None


def _usual_seconds(recording: Recording, context: TuningContext) -> float:
    replayer = Replayer(recording.module, context.classes, sees_arguments=False)
    calls = [(group, call) for group in recording.groups for call in group.calls]
    group, call = max(calls, key=lambda pair: (pair[1].typical, pair[1].weight))
    clock = cpu_seconds if context.target.device == "cpu" else wall_seconds
    with on_one_core():
        return min(clock(functools.partial(replayer.at_full_speed, replayer.arguments(group, call))) for _ in range(5))
