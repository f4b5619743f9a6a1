"""`tune`: a wrapped object runs its tuned modules in this process."""

import functools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..backends.table import BACKENDS
from ..backends.target import Target, choose_target
from ..capture.loading.model_file import make_pipeline
from ..capture.loading.samples import each_sample
from ..capture.recording.module_bounds import with_other_batch_sizes
from ..errors import BadInputError
from ..host.devices import device_of
from ..records.inspection import display_path
from ..records.options import Strategy, TuneOptions
from ..records.tuning import Attempt, TunedModule
from ..runtime.graphs.gpu_settings import working_on
from ..runtime.graphs.index_guard import guarding_probes
from ..runtime.graphs.proxy import Proxy
from ..runtime.values.discovery import find_modules
from ..tuning.context import TuningContext
from ..tuning.goals import Goal
from ..tuning.replay import open_routes
from ..tuning.search import ModuleSearch
from ..workflow.in_process import LiveSubject
from .jobs import as_tuple
from .live_object import Function, as_step
from .recording import RecordingModule

logger = logging.getLogger(__name__)

_LARGEST_BATCH = 8


@dataclass(frozen=True)
class TuneResult:
    """What `tune` did."""

    tuned: dict[str, str]
    """By path, the backend and precision that a module now runs in."""
    left_in_pytorch: dict[str, str]
    """By path, the reason."""
    attempts: tuple[Attempt, ...]


class _TunedForward(Proxy):
    """A proxy in the user's own process, where gradients may be enabled around it."""

    def __init__(self, module: torch.nn.Module, tuned: TunedModule, context: TuningContext, keep: object) -> None:
        warn = functools.partial(logger.warning, "%s runs in PyTorch for this call: %s", display_path(tuned.path))
        super().__init__(module, open_routes(tuned, context.target), context.classes, functools.lru_cache(warn))
        self._keep = keep  # Whatever owns the folder of the graphs.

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
    target = choose_target(options, BACKENDS, device_of(found.module for found in find_modules(obj).values()))
    with working_on(target.device):
        return _tune(obj, dataset, inference_function, options, target)


def _tune(
    obj: Any, dataset: Iterable[Any] | None, inference_function: Function | None, options: TuneOptions, target: Target
) -> TuneResult:
    wrappers = [f.module.forward for f in find_modules(obj).values() if isinstance(f.module.forward, RecordingModule)]
    if not wrappers:
        raise BadInputError("No module of the object is recording. Call wrap(obj, modules) first.")
    subject = LiveSubject()
    if dataset is not None:
        steps = {"run": as_step(inference_function)} if inference_function else {}
        subject.run_dataset(make_pipeline(obj, steps), each_sample(dataset))
    if not any(wrapper._recorder.was_called for wrapper in wrappers):
        raise BadInputError("Nothing was recorded. Call the wrapped object first, or give a dataset.")
    for wrapper in wrappers:
        wrapper.remove()
    starts = []
    for wrapper in wrappers:
        own_options = replace(options, strategy=Strategy(wrapper.strategy or options.strategy))
        context = TuningContext(own_options, target, wrapper._classes, wrapper._folder, _LARGEST_BATCH, is_served=False)
        largest = options.max_batch_size or _LARGEST_BATCH
        with guarding_probes():
            starts.append((with_other_batch_sizes(wrapper._recorder.recording(), largest, context.classes), context))
    search = ModuleSearch(subject, options, (), Goal())
    search.run(starts)
    for path, reason in search.left_in_pytorch.items():
        logger.warning("%s is not tuned whole: %s", display_path(path), reason)
    for note in search.notes:
        logger.warning(note)
    for tuned in search.chosen:
        recording, context = search.tried(tuned.path)
        _TunedForward(recording.module, tuned, context, wrappers).install()
    return TuneResult({tuned.path: tuned.candidate for tuned in search.chosen}, search.left_in_pytorch, search.attempts)
