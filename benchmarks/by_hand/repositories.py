"""Writes the models that ours is compared with. Instances and threads are Triton's defaults."""

import shutil
from pathlib import Path
from typing import Any

import torch
from google.protobuf import json_format, text_format
from huggingface_hub import snapshot_download
from tritonclient.grpc.model_config_pb2 import ModelConfig

from benchmarks.workloads import Workload

HERE = Path(__file__).parent
Tensors = dict[str, tuple[str, list[int]]]
_TOKENS: Tensors = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("INT64", [-1]))
_TEXT = ("STRING", [1])
_OUTPUTS: dict[str, Tensors] = {
    "text_embedding": {"embedding": ("FP32", [384])},
    "image_classification": {"label": _TEXT, "score": ("FP32", [1])},
    "text_generation": {"text": _TEXT},
}


def write_baselines(repository: Path, workload: Workload, with_ensemble: bool = True) -> list[str]:
    """Returns the names of their entries."""
    request, answer = {workload.input_name: _TEXT}, _OUTPUTS[workload.example]
    _python(repository / "eager", workload.path, "whole", request, answer, merges=False)
    _python(repository / "merging", workload.path, "whole", request, answer, merges=True)
    if workload.example == "text_generation" or not with_ensemble:
        return ["eager", "merging"]
    model = workload.source().load_model()
    if workload.example == "text_embedding":
        module, given, made = model["encoder"], _TOKENS, {"hidden": ("FP32", [-1, 384])}
        example = dict(model["tokenizer"](["one", "two words"], padding=True, return_tensors="pt"))
        example = {name: example[name] for name in given}
        first, last, pooled = "tokenize", "pool", made | {"attention_mask": given["attention_mask"]}
    else:
        module, given, made = model["resnet"], {"pixels": ("FP32", [3, 224, 224])}, {"logits": ("FP32", [1000])}
        example, first, last, pooled = {"pixel_values": torch.randn(2, 3, 224, 224)}, "decode", "label", made
    _python(repository / "by_hand_first", workload.path, first, request, given, merges=False)
    _python(repository / "by_hand_last", workload.path, last, pooled, answer, merges=False)
    _config(repository / "by_hand_graph", given, made, backend="onnxruntime", dynamic_batching={})
    axes = [[0, *(axis for axis, size in enumerate(dims, 1) if size < 0)] for _, dims in given.values()]
    torch.onnx.export(
        module.cpu(),
        kwargs=example,
        f=repository / "by_hand_graph" / "1" / "model.onnx",
        input_names=list(given),
        output_names=list(made),
        dynamic_shapes={name: dict.fromkeys(a, torch.export.Dim.AUTO) for name, a in zip(example, axes, strict=True)},
        verbose=False,
    )
    steps = [
        {"model_name": f"by_hand_{name}", "model_version": 1, "input_map": _same(takes), "output_map": _same(gives)}
        for name, takes, gives in (("first", request, given), ("graph", given, made), ("last", pooled, answer))
    ]
    _config(repository / "by_hand", request, answer, platform="ensemble", ensemble_scheduling={"step": steps})
    return ["eager", "merging", "by_hand"]


def write_peers(repository: Path, workload: Workload) -> list[str]:
    """Each merges the requests that wait."""
    if any(peer.startswith("sentence_transformers") for peer in workload.peers):
        # The server is offline, and the example itself has no use for the files that describe the pooling.
        snapshot_download(workload.source().NAME, allow_patterns="*.json")
    for peer in workload.peers:
        request, answer = {workload.input_name: _TEXT}, _OUTPUTS[workload.example]
        _python(repository / peer, workload.path, peer, request, answer, merges=True, file="peers.py")
    return list(workload.peers)


def write_generators(repository: Path, example: Path, inputs: Tensors, kind: str) -> list[str]:
    answer = {"text": _TEXT}
    _python(repository / "eager", example, f"eager_{kind}", inputs, answer, merges=False)
    _python(repository / "ctranslate2", example, f"ctranslate2_{kind}", inputs, answer, merges=True, file="peers.py")
    if kind != "conversation":
        return ["eager", "ctranslate2"]
    name = "onnxruntime_genai"
    _python(repository / name, example, f"{name}_{kind}", inputs, answer, merges=False, file="peers.py")
    return ["eager", "ctranslate2", name]


def _same(tensors: Tensors) -> dict[str, str]:
    return {name: name for name in tensors}


def _python(
    folder: Path, example: Path, factory: str, inputs: Tensors, outputs: Tensors, merges: bool, file: str = "steps.py"
) -> None:
    settings = {"file": HERE / file, "factory": factory, "example": example, "merges": merges}
    parameters = {key: {"string_value": str(value)} for key, value in settings.items()}
    batching = {"dynamic_batching": {}} if merges else {}
    _config(folder, inputs, outputs, backend="python", parameters=parameters, **batching)
    shutil.copy(HERE / "python_model.py", folder / "1" / "model.py")


def _config(folder: Path, inputs: Tensors, outputs: Tensors, **fields: Any) -> None:
    for side, tensors in (("input", inputs), ("output", outputs)):
        fields[side] = [{"name": n, "data_type": f"TYPE_{dtype}", "dims": dims} for n, (dtype, dims) in tensors.items()]
    (folder / "1").mkdir(parents=True)
    config = json_format.ParseDict({"name": folder.name, "max_batch_size": 8, **fields}, ModelConfig())
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config))
