"""Loads and inspects what the user gives."""

import contextlib
import functools
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..capture.inspection import inspect_modules
from ..capture.loading.model_file import load_model_file
from ..capture.loading.onnx_file import load_onnx_file
from ..capture.loading.samples import bind_sample
from ..capture.loading.sequence_samples import each_sequence
from ..capture.loading.source_tracker import SourceTracker
from ..errors import BadInputError, user_code
from ..hub.model_source import model_source
from ..hub.request import HubModel
from ..records.inspection import Inspection
from ..records.user_model import UserModel
from ..runtime.state.snapshot import Snapshot


def require_file(path: Path) -> None:
    if not path.is_file():
        raise BadInputError(f"There is no file {path}. Give the path of your model.py or ONNX file, or hf:ORG/NAME.")


@contextlib.contextmanager
def loaded(
    model: Path | HubModel,
    inputs: Path | None = None,
    ignored: Iterable[Path] = (),
    arguments: Mapping[str, str] | None = None,
) -> Iterator[UserModel]:
    """Loads a model for the time of a job. It moves to the folder of a `model.py`, so other paths must be absolute."""
    if isinstance(model, HubModel) and arguments:
        # The file is written for one checkpoint: another might have another pooling or context.
        raise BadInputError("--set is for the load_model() of a model.py. `init` writes one for a checkpoint.")
    with _as_file(model) as path, _loaded_file(path, inputs, ignored, arguments) as user_model:
        yield user_model


@contextlib.contextmanager
def _as_file(model: Path | HubModel) -> Iterator[Path]:
    """Writes a checkpoint's `model.py` into a temporary folder. A file is passed on as it is."""
    if isinstance(model, Path):
        yield model
        return
    source, working_folder = model_source(model), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder).resolve() / "model.py"
        path.write_text(source, encoding="utf-8")
        try:
            yield path
        finally:
            os.chdir(working_folder)


@contextlib.contextmanager
def _loaded_file(
    path: Path, inputs: Path | None, ignored: Iterable[Path], arguments: Mapping[str, str] | None
) -> Iterator[UserModel]:
    require_file(path)
    if path.suffix.lower() == ".onnx":
        if arguments:
            raise BadInputError("--set is for the load_model() of a model.py. An ONNX file has none.")
        yield load_onnx_file(path, inputs)
    elif inputs:
        raise BadInputError("--inputs is for an ONNX file. A model.py gives its samples in sample_inputs().")
    else:
        with SourceTracker(path, ignored) as tracker:
            yield load_model_file(path, tracker, arguments or {})


def inspect_samples(model: UserModel, iterations: int, warmups: int, depths: range) -> Inspection:
    samples = list(itertools.islice(model.samples, max(iterations, warmups)))
    if not samples:
        raise BadInputError("There are no samples. Give at least one example call.")
    if model.pipeline.has_sequences:
        samples = next(each_sequence(samples))
    calls = [bind_sample(model.pipeline, sample, number) for number, sample in enumerate(samples, 1)]
    return inspect_calls(model, calls, iterations, warmups, depths)


def inspect_calls(
    model: UserModel,
    calls: Sequence[dict[str, Any]],
    iterations: int,
    warmups: int,
    depths: range,
    clock: Callable[[], float] = time.perf_counter,
) -> Inspection:
    """Times the modules over `iterations` calls, taken from `calls` in turn, after `warmups` untimed ones.

    It then restores the model's state, unless the model had lazy parameters.
    """

    def run(number: int) -> None:
        with user_code(f"on sample {number % len(calls) + 1}"):
            if model.pipeline.has_sequences and number % len(calls) == 0:
                model.pipeline.start_sequence()
            model.pipeline(calls[number % len(calls)])

    timed, untimed = ([functools.partial(run, number) for number in range(count)] for count in (iterations, warmups))
    before = Snapshot(model.pipeline.model, model.namespaces)
    try:
        return inspect_modules(model.pipeline.model, timed, untimed, depths, clock)
    finally:
        if not before.had_lazy_parameters:
            before.restore()
