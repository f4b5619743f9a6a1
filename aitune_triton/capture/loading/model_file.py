"""Loads `model.py`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import BadInputError, user_code
from ...records.inspection import display_path
from ...records.stored_calls import SEED
from ...records.user_model import UserModel
from ...runtime.accuracy_gate import AccuracyGate
from ...runtime.pipeline import START_SEQUENCE, STEPS, Pipeline, seed_everything
from ...runtime.values.discovery import find_modules
from ...runtime.values.signatures import signature_of
from ...runtime.worker.user_source import PackageNameError, import_source, load_arguments, steps_of
from .source_tracker import SourceTracker


def load_model_file(path: Path, tracker: SourceTracker, given: Mapping[str, str]) -> UserModel:
    """Imports the file, and calls `load_model()` with the `given` arguments and then `sample_inputs()`."""
    # So that an unchanged file gives the same weights and samples, and the cache can know it.
    seed_everything(SEED)
    with user_code(f"while {path.name} was imported"):
        try:
            module = import_source(path)
        except PackageNameError as error:
            raise BadInputError(f"{error}. Rename it.") from None
    tracker.add_declared(getattr(module, "data_files", ()))
    for name in ("load_model", "sample_inputs"):
        if not hasattr(module, name):
            raise BadInputError(f"{path} must define {name}(). docs/model.md has a short example.")
    for name in ("load_model", "sample_inputs", "accept", START_SEQUENCE, *STEPS):
        if hasattr(module, name) and not callable(getattr(module, name)):
            raise BadInputError(f"In {path}, {name} must be a function. Rename that variable.")
    gate = _declared_gate(vars(module), path)
    try:
        arguments = load_arguments(module.load_model, given)
    except (TypeError, ValueError) as error:
        names = ", ".join(signature_of(module.load_model).parameters)
        raise BadInputError(f"--set does not fit load_model({names}): {error}.") from None
    with tracker.loading(), user_code("in load_model()"):
        model = module.load_model(**arguments)
    tracker.note_library_effects(model)
    with tracker.sampling(), user_code("in sample_inputs()"):
        samples = module.sample_inputs()
    return UserModel(
        make_pipeline(model, steps_of(module)),
        tracker.untracked(samples),
        getattr(module, "dynamic_shapes", None),
        getattr(module, "accept", None),
        tracker.source,
        {module.__name__: vars(module) for module in tracker.modules()},
        put_in_eval_mode(model),
        dict(given),
        _untracked_gate(gate, tracker) if gate else None,
        batch_requests=getattr(module, "batch_requests", False),
        api=getattr(module, "api", None),
        sampling_rate=getattr(module, "sampling_rate", None),
    )


def _declared_gate(namespace: Mapping[str, Any], path: Path) -> AccuracyGate | None:
    """Returns the file's gate. One that is declared in a way that would not run is an error."""
    gate = namespace.get("accuracy_gate")
    if isinstance(gate, AccuracyGate):
        return gate
    if gate is not None:
        raise BadInputError(f"In {path}, accuracy_gate must be an AccuracyGate, not a {type(gate).__name__}.")
    misnamed = [name for name, value in namespace.items() if isinstance(value, AccuracyGate)]
    if misnamed and "accuracy_gate" not in namespace:
        raise BadInputError(f"In {path}, the gate {misnamed[0]} would not run. Name it accuracy_gate.")
    return None


def _untracked_gate(gate: AccuracyGate, tracker: SourceTracker) -> AccuracyGate:
    """Returns the gate, changed so that the files of its samples are not copied into the repository."""

    def samples() -> Iterable[Any]:
        with tracker.sampling():
            return tracker.untracked(gate.samples())

    return replace(gate, samples=samples)


def make_pipeline(model: Any, steps: Mapping[str, Callable[..., Any]]) -> Pipeline:
    """Joins the model and its steps, or says why they cannot be served."""
    if not find_modules(model):
        raise BadInputError(
            f"The model, a {type(model).__name__}, holds no torch.nn.Module. "
            "load_model() must return one, or an object, list or dict that holds some."
        )
    if "run" not in steps and not callable(model):
        raise BadInputError(f"The model, a {type(model).__name__}, cannot be called. Define run(model, ...).")
    try:
        return Pipeline(model, steps)
    except ValueError as error:
        raise BadInputError(
            f"The model's parameters cannot be read ({error}). preprocess and run take the model first, "
            "then their inputs by name; define run(model, ...) if the model has no Python signature."
        ) from error


def put_in_eval_mode(model: Any) -> tuple[str, ...]:
    """Puts every module in eval mode. Returns a note for the report if that changed any."""
    training = {path: found.module for path, found in find_modules(model).items() if found.module.training}
    for module in training.values():
        module.eval()
    if not training:
        return ()
    first = display_path(next(iter(training)))
    return (f"Modules in training mode were put in eval mode: {len(training)}, starting with {first}.",)
