"""`inspect` and `build`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backends.table import BACKENDS
from ..errors import BadInputError
from ..records.inspection import Inspection
from ..records.options import BuildOptions, Programs, TuneOptions
from ..records.report import Report
from ..runtime.accuracy_gate import AccuracyGate
from ..runtime.pipeline import START_SEQUENCE
from ..workflow.loading import inspect_samples
from .live_object import Function, as_user_model

_DEFAULTS = TuneOptions()


def inspect(
    obj: Any,
    dataset: Iterable[Any],
    inference_function: Function | None = None,
    number_of_iterations: int = 10,
    warmup_iterations: int = 5,
    min_depth: int = 0,
    max_depth: int = 5,
) -> Inspection:
    """Time the modules that `obj` holds, over `number_of_iterations` calls.

    Each item of `dataset` is one call of `inference_function`, or of `obj`: a dict by keyword, a tuple by position,
    or one value. The object is left as it was found.
    """
    TuneOptions(min_depth=min_depth, max_depth=max_depth)
    if number_of_iterations < 1 or warmup_iterations < 0:
        raise BadInputError("number_of_iterations must be at least 1, and warmup_iterations at least 0.")
    with as_user_model(obj, dataset, {"run": inference_function}) as model:
        return inspect_samples(model, number_of_iterations, warmup_iterations, range(min_depth, max_depth + 1))


def build(
    obj: Any,
    dataset: Iterable[Any],
    out: str | os.PathLike[str],
    *,
    name: str = "model",
    inference_function: Function | None = None,
    preprocess: Function | None = None,
    postprocess: Function | None = None,
    start_sequence: Function | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
    accept: Callable[[Any, Any], Any] | None = None,
    accuracy_gate: AccuracyGate | None = None,
    batch_requests: bool = False,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    concurrency: Sequence[int] = _DEFAULTS.concurrency,
    perf: bool = True,
    search_time: float = BuildOptions.search_time,
    time_limit: float = BuildOptions.time_limit,
    max_queue: int | None = BuildOptions.max_queue,
    instances: int | None = None,
    model_version: int | None = None,
    report_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Do all that `aitune-triton build` does, and return what `report.json` holds.

    `options` are its other tuning options, with underscores: `device`, `strategy`, `latency_budget`, `rtol`, `atol`,
    `min_share`, `min_depth`, `max_depth`, `max_batch_size`, `layout` and `triton_release`. Raises `AituneError`.
    """
    from ..workflow.building import Build  # The exporter takes seconds to import, and `inspect` needs none.

    folder = Path(out).resolve()
    tuning = TuneOptions(as_tuple(backends), as_tuple(precisions), concurrency=tuple(concurrency), **options)
    reports = folder.parent if report_dir is None else Path(report_dir).resolve()
    # No cache: nothing shows whether the code behind a live object has changed.
    serving = (search_time, model_version, time_limit, max_queue, instances)
    job = Build(BuildOptions(name, folder, reports, tuning, perf, False, Programs(), *serving), BACKENDS)
    steps = {"preprocess": preprocess, "run": inference_function, "postprocess": postprocess}
    with as_user_model(obj, dataset, steps | {START_SEQUENCE: start_sequence}) as model:
        model = replace(model, dynamic_shapes=dynamic_shapes, accept=accept, accuracy_gate=accuracy_gate)
        return job.run(replace(model, batch_requests=batch_requests))


def as_tuple(names: Sequence[str]) -> tuple[str, ...]:
    """Returns names as a tuple. One string is one name."""
    return (names,) if isinstance(names, str) else tuple(names)
