"""`tune` and `load`: an object runs its tuned modules in this process."""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..backends.table import BACKENDS
from ..backends.target import Target, choose_target
from ..capture.loading.model_file import make_pipeline, put_in_eval_mode
from ..capture.loading.samples import each_sample
from ..capture.recording.module_bounds import with_other_batch_sizes
from ..errors import BadInputError
from ..host.devices import device_of
from ..records.inspection import display_path
from ..records.options import Strategy, TuneOptions
from ..records.tuning import Attempt
from ..runtime.graphs.gpu_settings import working_on
from ..runtime.graphs.index_guard import guarding_probes
from ..runtime.graphs.lent_weights import lending
from ..runtime.graphs.proxy import Proxy, Route
from ..runtime.graphs.stand_in import ForwardStandIn
from ..runtime.values.class_names import ClassTable
from ..runtime.values.discovery import find_modules
from ..tuning.context import TuningContext
from ..tuning.goals import Goal
from ..tuning.replay import open_routes
from ..tuning.search import ModuleSearch
from ..workflow.in_process import LiveSubject
from .jobs import as_tuple
from .live_object import Function, as_step
from .recording import RecordingModule
from .saved_tuning import (
    SavedTuning,
    describe_module,
    find_classes,
    open_saved_routes,
    read_tuning,
    require_same_module,
    write_tuning,
)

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
    _made: SavedTuning = field(repr=False, compare=False)
    _owners: object = field(repr=False, compare=False)
    """Whatever owns the folders of the graphs."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the graphs into a folder, from which `load` puts them into the same object in another process."""
        write_tuning(self._made, Path(folder))


class _TunedForward(Proxy):
    """A proxy in the user's own process, where gradients may be enabled around it."""

    def __init__(
        self, module: torch.nn.Module, path: str, routes: Sequence[Route], classes: ClassTable, keep: object = None
    ) -> None:
        warn = functools.partial(logger.warning, "%s runs in PyTorch for this call: %s", display_path(path))
        super().__init__(module, routes, classes, functools.lru_cache(warn))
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
        return _tune(obj, dataset, inference_function, options, replace(target, keeps_graphs_beside_modules=True))


def load(obj: Any, folder: str | os.PathLike[str]) -> dict[str, str]:
    """Make `obj` run the graphs that were saved from an equal object, with no tuning, and put it in eval mode.

    Returns, by path, the backend and precision that a module now runs in. Raises `AituneError` if the code, the
    weights or this machine do not fit. The folder holds code: load only one that you trust.
    """
    folder = Path(folder).resolve()
    tuning = read_tuning(folder)
    modules = {path: found.module for path, found in find_modules(obj).items()}
    for module in modules.values():
        if isinstance(module.forward, ForwardStandIn):
            module.forward.remove()
    for note in put_in_eval_mode(obj):
        logger.warning(note)
    proxies = []
    for saved in tuning.modules:
        require_same_module(saved, modules)
        with lending(modules[saved.path]):
            routes = open_saved_routes(saved, folder, tuning.device)
        proxies.append(_TunedForward(modules[saved.path], saved.path, routes, find_classes(saved)))
    for proxy in proxies:
        proxy.install()
    return {saved.path: saved.candidate for saved in tuning.modules}


def _tune(
    obj: Any, dataset: Iterable[Any] | None, inference_function: Function | None, options: TuneOptions, target: Target
) -> TuneResult:
    """Searches for the best graphs for the modules that are recording, and installs them in `obj`."""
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
    made = []
    for tuned in search.chosen:
        recording, context = search.tried(tuned.path)
        made.append(describe_module(recording.module, tuned, context.classes))
        with lending(recording.module):
            routes = open_routes(tuned, context.target)
        _TunedForward(recording.module, tuned.path, routes, context.classes, wrappers).install()
    candidates = {tuned.path: tuned.candidate for tuned in search.chosen}
    saved = SavedTuning(target.device, tuple(made), checksums={})
    return TuneResult(candidates, search.left_in_pytorch, search.attempts, saved, wrappers)
