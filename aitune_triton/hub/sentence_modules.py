"""Reads how a Sentence Transformers checkpoint makes an embedding or a score out of its network's output."""

from dataclasses import dataclass
from typing import Any

from ..errors import BadInputError
from .checkpoint import Checkpoint

_LIBRARY_PREFIX = "sentence_transformers."
_NETWORK_SETTINGS = "sentence_bert_config.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_lasttoken": "lasttoken",
}
_PLAIN_TEXT_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


@dataclass(frozen=True)
class Pooling:
    """An embedding that a few lines of PyTorch compute from the network's output."""

    mode: str
    normalizes: bool


def has_foreign_modules(checkpoint: Checkpoint) -> bool:
    """Tells whether a module's class comes from the checkpoint, or from some other package."""
    return not all(module["type"].startswith(_LIBRARY_PREFIX) for module in _modules(checkpoint))


def model_type(checkpoint: Checkpoint) -> str | None:
    """Gives the class of Sentence Transformers that saved the checkpoint, or None if that library did not."""
    if not checkpoint.has("modules.json"):
        return None
    return str(checkpoint.read(_MODEL_SETTINGS).get("model_type", "SentenceTransformer"))


def max_tokens(checkpoint: Checkpoint) -> int | None:
    length = checkpoint.read(_NETWORK_SETTINGS).get("max_seq_length")
    return length if type(length) is int else checkpoint.max_tokens


def plain_pooling(checkpoint: Checkpoint) -> Pooling | None:
    """Gives the checkpoint's pooling, or None if it does more than that, and so needs its own library."""
    if checkpoint.config.get("is_encoder_decoder") or checkpoint.architecture.endswith("EncoderModel"):
        return None
    if not checkpoint.has("modules.json"):
        return Pooling("mean", normalizes=False)  # What the library does with a bare network.
    modules, classes = _modules(checkpoint), _class_names(checkpoint)
    if classes not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return None
    if not _feeds_text_unchanged(checkpoint) or not checkpoint.has(f"{modules[1]['path']}/config.json"):
        return None
    settings = checkpoint.read(f"{modules[1]['path']}/config.json")
    flags = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    mode = settings.get("pooling_mode") or (_POOLING_FLAGS.get(flags[0]) if len(flags) == 1 else None)
    return Pooling(str(mode), normalizes="Normalize" in classes) if mode in _POOLING_FLAGS.values() else None


def plain_activation(checkpoint: Checkpoint) -> str | None:
    """Gives what a reranker applies to its logit: Sigmoid or Identity. None if it needs its own library."""
    is_one_network = _class_names(checkpoint) == ["Transformer"] and _feeds_text_unchanged(checkpoint)
    if checkpoint.has("modules.json") and not is_one_network:
        return None
    if not checkpoint.architecture.endswith("ForSequenceClassification"):
        return None
    # The library has kept it in three places. This is its order of preference.
    path = (
        checkpoint.read(_MODEL_SETTINGS).get("activation_fn")
        or (checkpoint.config.get("sentence_transformers") or {}).get("activation_fn")
        or checkpoint.config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    name = str(path).rpartition(".")[2]
    return name if str(path).startswith("torch.nn.") and name in ("Sigmoid", "Identity") else None


def _modules(checkpoint: Checkpoint) -> list[dict[str, str]]:
    modules = checkpoint.read_any("modules.json") if checkpoint.has("modules.json") else []
    if not isinstance(modules, list) or not all(map(_is_module, modules)):
        raise BadInputError(f"modules.json of {checkpoint.name} must list objects that have a 'type' and a 'path'.")
    return modules


def _is_module(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("type"), str) and isinstance(entry.get("path"), str)


def _class_names(checkpoint: Checkpoint) -> list[str]:
    return [module["type"].rpartition(".")[2] for module in _modules(checkpoint)]


def _feeds_text_unchanged(checkpoint: Checkpoint) -> bool:
    """Tells whether the text goes straight to the tokenizer. A setting that is not known here counts against it."""
    model_settings = checkpoint.read(_MODEL_SETTINGS)
    if model_settings.get("default_prompt_name") or model_settings.get("truncate_dim"):
        return False
    if has_foreign_modules(checkpoint) or _modules(checkpoint)[0]["path"] or not checkpoint.has(_NETWORK_SETTINGS):
        return False
    settings = checkpoint.read(_NETWORK_SETTINGS)
    output = _PLAIN_TEXT_OUTPUTS.get(settings.pop("transformer_task", "feature-extraction"))
    plain_text = {"text": {"method": "forward", "method_output_name": output}}
    if output is None or settings.pop("modality_config", plain_text) != plain_text:
        return False
    return not any(value for key, value in settings.items() if key not in ("max_seq_length", "module_output_name"))
