"""Times the modules that run."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..host.devices import wait_for_gpu
from ..records.inspection import Inspection, ModuleInfo
from ..runtime.graphs.stand_in import ForwardStandIn
from ..runtime.values.discovery import FoundModule, find_modules
from ..runtime.values.dtypes import dtype_name
from .observing import observe

logger = logging.getLogger(__name__)


class _TimedForward(ForwardStandIn):
    """Not a hook: some modules leave their fast path when they see one."""

    def __init__(
        self,
        found: FoundModule,
        running: list["_TimedForward"],
        edges: dict[tuple[str | None, str], None],
        clock: Callable[[], float],
    ) -> None:
        super().__init__(found.module)
        self.found = found
        self.count = 0
        self.seconds = 0.0
        self.input_types: dict[str, None] = {}
        self.output_types: dict[str, None] = {}
        self._running = running
        self._edges = edges
        self._clock = clock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(timer is self for timer in self._running):
            return self.original(*args, **kwargs)
        self._edges[self._running[-1].found.path if self._running else None, self.found.path] = None
        self._running.append(self)
        wait_for_gpu()
        start = self._clock()
        try:
            result = self.original(*args, **kwargs)
            wait_for_gpu()
        finally:
            self.seconds += self._clock() - start
            self.count += 1
            self._running.pop()
        self.input_types |= {type(value).__name__: None for value in (*args, *kwargs.values())}
        self.output_types[type(result).__name__] = None
        return result


def inspect_modules(
    model: Any,
    calls: Sequence[Callable[[], object]],
    warmups: Sequence[Callable[[], object]],
    depths: range,
    clock: Callable[[], float],
) -> Inspection:
    """Runs `warmups` and then `calls`, and returns the times and callers of the modules at `depths` that ran."""
    found = find_modules(model)
    running: list[_TimedForward] = []
    edges: dict[tuple[str | None, str], None] = {}
    timers = {
        path: _TimedForward(module, running, edges, clock) for path, module in found.items() if module.depth in depths
    }
    with torch.no_grad():
        for call in warmups:
            call()
        total = sum(observe(list(timers.values()), functools.partial(_seconds_of, call, clock)) for call in calls)
    order = list(dict.fromkeys(path for _, path in edges))
    logger.debug("order of execution: %s", order)
    infos: dict[str, ModuleInfo] = {}
    for path in sorted(order, key=lambda path: found[path].depth):
        parent = found[path].parent
        while parent is not None and parent not in infos:
            parent = found[parent].parent
        infos[path] = _describe(timers[path], None if parent is None else infos[parent], total)
    callees: dict[str | None, tuple[ModuleInfo, ...]] = {}
    for caller, path in edges:
        callees[caller] = (*callees.get(caller, ()), infos[path])
    return Inspection(tuple(infos[path] for path in order), total, callees)


def _seconds_of(call: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    call()
    wait_for_gpu()
    return clock() - start


def _describe(timer: _TimedForward, parent: ModuleInfo | None, total: float) -> ModuleInfo:
    """Returns a timed module's facts: its calls, its share of `total` seconds, its types and its size."""
    module = timer.module
    parameters = list(module.parameters())
    return ModuleInfo(
        module=module,
        name=type(module).__name__,
        object_path=timer.found.path,
        parent=parent,
        depth=timer.found.depth,
        execution_count=timer.count,
        total_execution_time=timer.seconds,
        share=min(timer.seconds / total, 1.0),
        input_types=tuple(timer.input_types),
        output_types=tuple(timer.output_types),
        num_parameters=sum(parameter.numel() for parameter in parameters),
        num_layers=sum(not any(True for _ in member.children()) for member in module.modules()),
        precisions=tuple(sorted({dtype_name(parameter.dtype) for parameter in parameters})),
    )
