"""Loads and inspects what the user gives."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..capture.inspection import inspect_modules
from ..capture.loading.model_file import load_model_file
from ..capture.loading.onnx_file import load_onnx_file
from ..capture.loading.samples import bind_sample
from ..capture.loading.source_tracker import SourceTracker
from ..capture.snapshot import Snapshot
from ..errors import BadInputError, user_code
from ..records.capture import UserModel
from ..records.inspection import Inspection


def require_file(path: Path) -> None:
    if not path.is_file():
        raise BadInputError(f"There is no file {path}. Give the path of your model.py, or of an ONNX file.")


@contextlib.contextmanager
def loaded(
    path: Path, inputs: Path | None = None, ignored: Iterable[Path] = (), arguments: Mapping[str, str] | None = None
) -> Iterator[UserModel]:
    """Moves to the folder of a `model.py`, so all other paths must be absolute."""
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
    calls = [bind_sample(model.pipeline, sample, number) for number, sample in enumerate(samples, 1)]
    return inspect_calls(model, calls, iterations, warmups, depths)


def inspect_calls(
    model: UserModel, calls: Sequence[dict[str, Any]], iterations: int, warmups: int, depths: range
) -> Inspection:
    def run(number: int) -> None:
        with user_code(f"on sample {number % len(calls) + 1}"):
            model.pipeline(calls[number % len(calls)])

    timed, untimed = ([functools.partial(run, number) for number in range(count)] for count in (iterations, warmups))
    before = Snapshot(model.pipeline.model, model.namespaces)
    try:
        return inspect_modules(model.pipeline.model, timed, untimed, depths)
    finally:
        if not before.had_lazy_parameters:
            before.restore()
