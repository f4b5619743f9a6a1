"""Writes a model's `config.pbtxt` and its warm-up data, and holds the config to the native backends' rules."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..backends.native_rules import renamed
from ..backends.target import Target
from ..errors import CheckFailedError
from ..records.manifest import EMBEDDED_CONFIG
from ..records.stored_calls import EntryCall, raw_bytes, size_in_bytes
from ..runtime.specs import Role
from ..runtime.values.wire import Arrays, count_rows, to_wire
from ..templating import render
from .layout import ConfigTensor, TritonModel


def header(model: str, entry: str) -> str:
    return f"# {model}: written by aitune-triton for {entry}. A rebuild replaces it."


def write_config(folder: Path, model: TritonModel, entry: str, calls: Sequence[EntryCall], target: Target) -> None:
    """Writes a model's `config.pbtxt` and warm-up data, and a config for the embedded server if that needs its own.

    Raises `CheckFailedError` if the target release of Triton would not load the model's graph.
    """
    arrays = _warmup_request(model, calls)
    warmup: list[ConfigTensor] = []
    files: list[str] = []
    for tensor in (tensor for tensor in model.inputs if tensor.name in arrays):
        (folder / "warmup").mkdir(exist_ok=True)
        content = _warmup_bytes(arrays, tensor)
        # By content, so that the data of two versions can lie here while one config replaces the other.
        files.append(f"input-{hashlib.sha256(content).hexdigest()[:16] if model.name == entry else len(files)}")
        (folder / "warmup" / files[-1]).write_bytes(content)
        warmup.append(replace(tensor, dims=arrays[tensor.name].shape[model.max_batch_size > 0 :]))
    cuda = target.backend(model.graph.backend).cuda_options() if model.graph and model.gpu is not None else {}
    platform = target.backend(model.graph.backend).platform if model.graph else None
    values = {"header": header(model.name, entry), "model": model, "cuda_options": cuda}
    values |= {"warmup": warmup, "warmup_files": files}
    text = render("config.pbtxt.j2", platform=platform, **values)
    config = json_format.MessageToDict(text_format.Parse(text, ModelConfig()), preserving_proto_field_name=True)
    if graph := model.graph:
        backend, release = target.backend(graph.backend), target.release
        inputs, outputs = (renamed(ports, model.config_names) for ports in (graph.inputs, graph.outputs))
        problems = backend.rules.load_problems(config, inputs, outputs, graph.profiles, release)
        if problems := [*problems, *backend.release_problems(graph.path, release)]:
            raise CheckFailedError(f"Triton {release.name} would not load {model.name}: {'; '.join(problems)}.")
    (folder / "config.pbtxt").write_text(text, encoding="utf-8")
    if platform:  # The embedded server is older than the platform, and refuses its name.
        (folder / "configs").mkdir()
        embedded = render("config.pbtxt.j2", platform=None, **values)
        (folder / "configs" / f"{EMBEDDED_CONFIG}.pbtxt").write_text(embedded, encoding="utf-8")


def _warmup_request(model: TritonModel, calls: Sequence[EntryCall]) -> Arrays:
    """Returns the inputs that Triton warms the model up with, or an empty dict if it gets no warm-up.

    A graph gets its stored feed. A Python model gets the smallest typical request, of one row if it batches.
    """
    if model.graph:
        with np.load(model.graph.warmup) as arrays:
            return to_wire(
                {model.config_names.get(name, name): arrays[name] for name in arrays}, model.max_batch_size > 0
            )
    # Triton loads models in no set order, so the glue cannot call its graphs while it loads.
    if not model.serving or model.serving.role == Role.POSTPROCESS or model.serving.interface.streams:
        return {}
    if any(step.file is None for graphs in model.serving.modules.values() for g in graphs for step in g.steps):
        return {}
    batches = model.serving.interface.max_batch_size > 0
    usable = [
        call.request
        for call in calls
        if call.typical
        and all(array.size for array in call.request.values())
        and (count_rows(call.request) == 1 or not batches)
    ]
    return to_wire(min(usable, key=size_in_bytes), batches) if usable else {}


def _warmup_bytes(arrays: Arrays, tensor: ConfigTensor) -> bytes:
    array = arrays[tensor.name]
    if tensor.data_type == "TYPE_BF16":  # Recorded as float32, of which it is the upper half.
        array = (array.view(np.uint32) >> 16).astype(np.uint16)
    return raw_bytes(array)
