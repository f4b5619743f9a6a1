"""Loads the user's code and model from a Python model's own folder."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..full_precision import convert_to_fp32
from ..graphs.gpu_settings import large_ones_on_host
from ..pipeline import Pipeline, seed_everything
from ..specs import SEED, WEIGHTS_FOLDER, Serving
from ..values.class_names import ClassTable
from ..values.discovery import find_modules
from .left_out import GuardedPipeline, LeftOut, LeftOutGuard
from .user_source import import_source, load_arguments, steps_of

SOURCE_FOLDER = "source"
HUB_FOLDER = "hub"
SAVED_FILE = Path(WEIGHTS_FOLDER, "model.pt")


def import_bundled_source(folder: Path, source_file: str) -> ModuleType:
    if (folder / HUB_FOLDER).is_dir():
        os.environ.update(HF_HUB_CACHE=str(folder / HUB_FOLDER), HF_HUB_OFFLINE="1")
    return import_source(folder / SOURCE_FOLDER / source_file)


def load_saved(folder: Path, weights_on_host: bool = False) -> Any:
    # Mapped, not read: the weights of a tuned module take no memory unless a call falls back to PyTorch.
    placing: Any = large_ones_on_host if weights_on_host else None
    path = folder / SAVED_FILE
    if not path.parent.is_dir():  # `verify --requests` also loads the models of formats 1 and 2.
        path = folder / SAVED_FILE.name
    return torch.load(path, placing, mmap=True, weights_only=False)


def load_pipeline(folder: Path, serving: Serving, weights_on_host: bool = False) -> Pipeline:
    classes = ClassTable()
    if serving.source_file is None:
        saved = _load_whole(folder, weights_on_host)
        classes.seen.update(saved["classes"])
        return Pipeline(saved["model"], saved["steps"], classes)
    seed_everything(SEED)  # What loading draws at random is then what the build drew.
    source = import_bundled_source(folder, serving.source_file)
    if serving.model_is_saved:
        saved = _load_whole(folder, weights_on_host)
        model = saved["model"]
    else:
        model = source.load_model(**load_arguments(source.load_model, serving.load_arguments))
        saved = load_saved(folder)
        for found in find_modules(model).values():
            found.module.eval()
        # The graphs hold the weights of the build, so the rest of the model must too.
        for key, tensor in weights_of(model):
            tensor.data = saved["weights"][key]
        if saved["in_fp32"]:
            convert_to_fp32(model)
    for module_name, values in saved["globals"].items():
        __import__(module_name)
        vars(sys.modules[module_name]).update(values)
    if saved["left_out"] == LeftOut():
        return Pipeline(model, steps_of(source), classes)
    LeftOutGuard(folder / SOURCE_FOLDER, saved["left_out"]).install()
    return GuardedPipeline(model, steps_of(source), classes)


def _load_whole(folder: Path, weights_on_host: bool) -> Any:
    saved = load_saved(folder, weights_on_host)
    for registration in saved["registrations"]:
        registration.apply()
    return saved


def weights_of(model: Any) -> Iterator[tuple[tuple[str, str], torch.Tensor]]:
    for path, found in find_modules(model).items():
        for name, tensor in (*found.module.named_parameters(recurse=False), *found.module.named_buffers(recurse=False)):
            yield (path, name), tensor
