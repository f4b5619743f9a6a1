"""Fills the folder of a Python model with all that it needs: the runtime, the user's files and the saved model."""

import contextlib
import hashlib
import importlib
import shutil
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ..errors import BadInputError, require_sound_storage, summarize
from ..host.files import PACKAGE_FOLDER, users_modules
from ..host.library_globals import registrations_of
from ..records.source import UserFiles
from ..records.user_model import UserModel
from ..runtime.full_precision import is_converted
from ..runtime.state.digest import digest_of
from ..runtime.state.walker import Place
from ..runtime.worker.bundle import HUB_FOLDER, SAVED_FILE, SOURCE_FOLDER, load_saved, weights_of


@dataclass(frozen=True)
class Bundle:
    """What a Python model has to know of its own folder."""

    source_file: str | None
    model_is_saved: bool
    python: str | None
    weights_digest: str
    weights_origins: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What the server needs beyond the repository."""


def write_bundle(folder: Path, model: UserModel) -> Bundle:
    """Writes the runtime, the saved model and the user's files into `folder`, and returns what serving them needs.

    If a saved model cannot stand for `load_model()`, the weights are saved instead, and the server calls it again.
    """
    shutil.copytree(
        PACKAGE_FOLDER / "runtime", folder / "aitune_triton" / "runtime", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copyfile(PACKAGE_FOLDER / "__init__.py", folder / "aitune_triton" / "__init__.py")
    shutil.copyfile(PACKAGE_FOLDER / "runtime" / "relay" / "triton_model.py", folder / "model.py")
    (folder / SAVED_FILE).parent.mkdir()
    digest = _weights_digest(model)
    if model.source is None:
        _save_live_object(folder, model)
        return Bundle(None, True, _python_needed(folder), digest)
    source = model.source()
    notes, warnings = list(source.notes), list[str]()
    files, hub_folders = source.files, set(source.hub_folders)
    if source.set_up:
        problem: str | None = f"load_model() {source.set_up}, which a saved model would lack"
    else:
        problem = _try_save(folder, {**_whole(model), "globals": source.globals, "left_out": source.left_out})
        problem = problem and f"The model cannot be saved ({problem})"
    if source.variables_read:
        effect = "The server reads them again: give it the same values" if problem else "The build froze their values"
        (warnings if problem else notes).append(
            f"load_model() reads the environment variables {', '.join(source.variables_read)}. {effect}."
        )
    if problem:
        notes.append(f"{problem}, so the server calls load_model() when it starts.")
        _save_weights(folder, model, source)
        files, hub_folders = source.files_to_load | files, {*hub_folders, *source.hub_folders_to_load}
    for place in source.placeholders:
        (folder / SOURCE_FOLDER / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / SOURCE_FOLDER / place).touch()
    for place, path in files.items():
        (folder / SOURCE_FOLDER / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / SOURCE_FOLDER / place)
    for hub_folder in hub_folders:
        # Its links are followed, so the blobs behind them are not needed again.
        shutil.copytree(hub_folder, folder / HUB_FOLDER / hub_folder.name, ignore=shutil.ignore_patterns("blobs"))
    warnings += [
        f"The code reads {path}, outside its own folder. The server needs that file too."
        for path in source.outside_files
    ]
    python = _python_needed(folder)
    return Bundle(source.main_file, problem is None, python, digest, source.origins, tuple(notes), tuple(warnings))


def _weights_digest(model: UserModel) -> str:
    """Digests the names, types, shapes and values of all parameters and buffers, on whichever device they are."""
    digest = hashlib.sha256()
    for key, tensor in weights_of(model.pipeline.model):
        has_values = not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
        place = Place(".".join(key), tensor.detach().cpu() if has_values else None)
        digest.update(digest_of([place], reads_all_values=True).encode())
    return digest.hexdigest()


def bundle_runner(folder: Path, runner: str) -> None:
    """Copies the file of a backend's runner to where the glue will import it."""
    module = runner.partition(":")[0]
    target = folder.joinpath(*module.split(".")).with_suffix(".py")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(str(importlib.import_module(module).__file__), target)


def _python_needed(folder: Path) -> str | None:
    """Returns the version of Python that the saved model needs, or None if it is tied to none.

    A lambda or a local class is saved as bytecode, which only this version of Python can run.
    """
    with zipfile.ZipFile(folder / SAVED_FILE) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    return "{}.{}".format(*sys.version_info) if b"cloudpickle" in pickled and b"_make_function" in pickled else None


def _whole(model: UserModel) -> dict[str, Any]:
    return {"model": model.pipeline.model, "registrations": registrations_of(model.pipeline.model)}


def _try_save(folder: Path, content: dict[str, Any]) -> str | None:
    try:
        torch.save(content, folder / SAVED_FILE, pickle_module=cloudpickle)
        load_saved(folder, weights_on_host=True)  # Or a GPU would have to hold the model twice.
    except OSError:
        raise
    except Exception as error:
        require_sound_storage(error)
        return summarize(error)
    return None


def _save_weights(folder: Path, model: UserModel, source: UserFiles) -> None:
    """Saves the weights and the globals that are tensors or arrays, for a server that calls `load_model()` itself.

    `load_model()` sets its own globals again; random ones that the import drew have to be kept.
    """
    plain = {
        module: {name: value for name, value in values.items() if type(value).__name__ in ("Tensor", "ndarray")}
        for module, values in source.globals.items()
    }
    weights = {key: tensor.detach() for key, tensor in weights_of(model.pipeline.model)}
    in_fp32 = is_converted(model.pipeline.model)
    content = {"weights": weights, "in_fp32": in_fp32, "globals": plain, "left_out": source.left_out}
    if problem := _try_save(folder, content):
        raise BadInputError(f"The model's weights cannot be saved: {problem}.")


def _save_live_object(folder: Path, model: UserModel) -> None:
    pipeline = model.pipeline
    with _own_code_by_value():
        problem = _try_save(folder, {**_whole(model), "steps": pipeline.steps, "classes": pipeline.classes.seen})
    if problem:
        raise BadInputError(
            f"The object cannot be saved ({problem}). Put it behind load_model() in a model.py, and build that file."
        )


@contextlib.contextmanager
def _own_code_by_value() -> Iterator[None]:
    """Makes cloudpickle save the user's classes and functions by value within the block.

    The server cannot import the user's modules, so their code has to go into the file.
    """
    modules = [m for name, m in users_modules().items() if name not in cloudpickle.list_registry_pickle_by_value()]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
