"""`tune`: a wrapped object runs its tuned modules in this process."""

import copy
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..backends.precisions import tolerance_for
from ..backends.table import BACKENDS
from ..backends.target import Target, choose_target
from ..capture.loading.model_file import make_pipeline
from ..capture.loading.samples import MOST_SAMPLES, bind_sample, each_sample
from ..capture.recording.module_bounds import with_other_batch_sizes
from ..capture.recording.recorder import Recorder
from ..checks.comparison import compare
from ..errors import BadInputError, user_code
from ..records.capture import Recording
from ..records.inspection import display_path
from ..records.options import Strategy, TuneOptions
from ..records.stored_calls import SEED
from ..records.tuning import Attempt, TunedModule
from ..runtime.dispatch.proxy import Proxy, install_for_good
from ..runtime.dispatch.stand_in import installed
from ..runtime.pipeline import Pipeline, seed_everything
from ..runtime.values.discovery import find_modules
from ..runtime.values.leaves import UnsupportedValueError, kind_of, split, to_array
from ..runtime.values.wire import Arrays
from ..tuning.module_tuner import ModuleTuner, TuningContext
from ..tuning.replay import Replayer, open_graph
from .jobs import as_tuple
from .live_object import Function, as_step
from .recording import RecordingModule

logger = logging.getLogger(__name__)

_CHECKED_SAMPLES = 8
_LARGEST_BATCH = 8


@dataclass(frozen=True)
class TuneResult:
    tuned: dict[str, str]
    """By path, the backend and precision that a module now runs in."""
    left_in_pytorch: dict[str, str]
    """By path, the reason."""
    attempts: tuple[Attempt, ...]


class _TunedForward(Proxy):
    def __init__(self, module: torch.nn.Module, variant: TunedModule, wrapper: RecordingModule, target: Target) -> None:
        routes = [(graph.contract, open_graph(graph.files, target)) for graph in variant.graphs]
        warn = functools.partial(logger.warning, "%s runs in PyTorch for this call: %s", display_path(variant.path))
        super().__init__(module, routes, wrapper._classes, functools.lru_cache(warn))
        self.variant = variant
        self._wrapper = wrapper  # Its folder holds the graphs.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(self.module.training and torch.is_grad_enabled()):
            return super().__call__(*args, **kwargs)


def tune(
    obj: Any,
    dataset: Iterable[Any] | None = None,
    inference_function: Function | None = None,
    *,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    device: str = "auto",
    max_batch_size: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> TuneResult:
    """Tune the modules that `wrap` made record, and make `obj` run them from now on.

    With a `dataset`, it is recorded first, and whole answers are checked as well as each module's. A call that no
    graph was proven for runs in PyTorch, with a logged warning.
    """
    options = TuneOptions(
        as_tuple(backends), as_tuple(precisions), device, rtol=rtol, atol=atol, max_batch_size=max_batch_size
    )
    target = choose_target(options, BACKENDS)
    wrappers = [f.module.forward for f in find_modules(obj).values() if isinstance(f.module.forward, RecordingModule)]
    if not wrappers:
        raise BadInputError("No module of the object is recording. Call wrap(obj, modules) first.")
    check = None if dataset is None else _WholeCheck(obj, dataset, inference_function, options)
    if not any(wrapper.graph_specs or wrapper._recorder.recording().skipped for wrapper in wrappers):
        raise BadInputError("Nothing was recorded. Call the wrapped object first, or give a dataset.")
    for wrapper in wrappers:
        wrapper.remove()
    proxies: list[_TunedForward] = []
    left: dict[str, str] = {}
    attempts: list[Attempt] = []
    for wrapper in wrappers:
        own_options = replace(options, strategy=Strategy(wrapper.strategy or options.strategy))
        context = TuningContext(own_options, target, wrapper._classes, wrapper._folder, _LARGEST_BATCH, is_served=False)
        pending = [
            with_other_batch_sizes(wrapper._recorder.recording(), max_batch_size or _LARGEST_BATCH, context.classes)
        ]
        while pending:
            recording = pending.pop(0)
            result = ModuleTuner(recording, context).tune()
            reason = result.reason
            outcomes = {attempt.candidate: attempt for attempt in result.attempts}
            for variant in result.ranked:
                proxy = _TunedForward(recording.module, variant, wrapper, target)
                reason = check.problem([*proxies, proxy]) if check else None
                status: Any = "failed" if reason else "chosen"
                outcomes[variant.candidate] = replace(outcomes[variant.candidate], status=status, reason=reason or "")
                if not reason:
                    proxies.append(proxy)
                    break
            attempts += outcomes.values()
            if reason:
                left[recording.path] = reason
                logger.warning("%s is not tuned whole: %s", display_path(recording.path), reason)
                pending += [] if result.lost_race else _record_children(recording, context)
    install_for_good(proxies)
    return TuneResult({proxy.variant.path: proxy.variant.candidate for proxy in proxies}, left, tuple(attempts))


def _record_children(parent: Recording, context: TuningContext) -> Iterator[Recording]:
    """By making the parent's recorded calls again."""

    def callable_children(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
        for name, child in module.named_children():
            is_container = isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
            child_path = f"{path}.{name}" if path else name
            yield from callable_children(child, child_path) if is_container else [(child_path, child)]

    children = callable_children(parent.module, parent.path)
    recorders = [Recorder(child, path, context.classes, context.scratch, seeded=False) for path, child in children]
    replayer = Replayer(parent.module, context.classes, sees_arguments=True)
    with installed(recorders):
        for group in parent.groups:
            for call in group.calls:
                replayer.in_pytorch(replayer.arguments(group, call))
                for recorder in recorders:
                    recorder.end_request()
    return (recording for recorder in recorders if (recording := recorder.recording()).groups)


class _WholeCheck:
    """Runs the dataset, which records it, and keeps PyTorch's answers to its first calls."""

    def __init__(self, obj: Any, dataset: Iterable[Any], function: Function | None, options: TuneOptions) -> None:
        self._pipeline: Pipeline = make_pipeline(obj, {"run": as_step(function)} if function else {})
        self._options = options
        self._calls: list[tuple[dict[str, Any], Arrays]] = []
        for number, sample in enumerate(itertools.islice(each_sample(dataset), MOST_SAMPLES), 1):
            arguments = bind_sample(self._pipeline, sample, number)
            answer = self._answer(arguments, number)
            self._calls += [(arguments, answer)] * (number <= _CHECKED_SAMPLES)

    def problem(self, proxies: Sequence[_TunedForward]) -> str | None:
        tolerance = tolerance_for((p.variant.precision for p in proxies), self._options.rtol, self._options.atol)
        with installed(proxies):
            for number, (arguments, expected) in enumerate(self._calls, 1):
                json_names = [name for name in expected if name.startswith("json ")]
                if problem := compare(expected, self._answer(arguments, number), tolerance, json_names).problem:
                    return f"end to end, on sample {number}, {problem}"
        return None

    def _answer(self, arguments: dict[str, Any], number: int) -> Arrays:
        seed_everything(SEED)
        with user_code(f"on sample {number}"):
            result = self._pipeline(copy.deepcopy(arguments))
        try:
            leaves = split(result, "", self._pipeline.classes, is_result=True)[1]
        except UnsupportedValueError as error:
            logger.warning("Whole answers are not compared: %s", error)
            return {}
        kinds = {name: kind_of(leaf, is_result=True) for name, leaf in leaves.items()}
        return {f"{kinds[name]} {name}": to_array(leaf, kinds[name], name) for name, leaf in leaves.items()}
