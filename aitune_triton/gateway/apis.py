"""Finds the inputs and outputs that each `api` uses. The build refuses a model in which they cannot be found."""

from collections.abc import Callable
from dataclasses import dataclass

from .models import Form, Model, Tensor

TOKEN_COUNTS = ("prompt_tokens", "completion_tokens")
FINISH_REASON = "finish_reason"


class MisfitError(Exception):
    """A model lacks something that its `api` needs. The message says what."""


@dataclass(frozen=True)
class Roles:
    """The inputs that a route fills in, and the output that is its answer."""

    inputs: tuple[Tensor, ...]
    output: Tensor


def roles_of(model: Model) -> Roles:
    """Matches a model to the `api` that it declares."""
    if model.api not in APIS:
        raise MisfitError(f"an api that is one of {', '.join(APIS)}")
    if model.has_sequences:
        raise MisfitError("a model without start_sequence, as its clients send no sequence id")
    roles = APIS[model.api](model)
    for tensor in model.inputs.values():
        if tensor not in roles.inputs and not tensor.optional:
            raise MisfitError(f"a default for the parameter {tensor.name!r}, as a client need not send it")
    for name in TOKEN_COUNTS:
        if name in model.outputs and not model.outputs[name].is_integer:
            raise MisfitError(f"whole numbers in the output {name!r}")
    if FINISH_REASON in model.outputs and not _is_text(model.outputs[FINISH_REASON]):
        raise MisfitError(f"text in the output {FINISH_REASON!r}")
    return roles


def _chat(model: Model) -> Roles:
    messages = model.inputs.get("messages")
    if messages is None or messages.form != Form.JSON or messages.shape != (-1,):
        raise MisfitError("a parameter `messages: list[dict]`, of any length")
    return Roles((messages,), _text_output(model))


def _completions(model: Model) -> Roles:
    prompt = model.inputs.get("prompt")
    if prompt is None or not _is_text(prompt) or prompt.shape not in ((), (1,), (-1,)):
        raise MisfitError("a parameter `prompt: str`")
    return Roles((prompt,), _text_output(model))


def _embeddings(model: Model) -> Roles:
    texts = [tensor for tensor in model.inputs.values() if _is_text(tensor)]
    if len(texts) > 1:
        texts = [tensor for tensor in texts if not tensor.optional]
    if len(texts) != 1 or texts[0].shape not in ((), (1,), (-1,)):
        raise MisfitError("exactly one parameter that takes the texts, as a list[str] of any length")
    vectors = _float_output(model, "embedding")
    is_one_vector = texts[0].shape != (-1,) and len(vectors.shape) == 1
    if len(vectors.shape) != 2 and not is_one_vector:
        raise MisfitError(f"one vector a text, but the output {vectors.name!r} has shape {list(vectors.shape)}")
    return Roles((texts[0],), vectors)


def _rerank(model: Model) -> Roles:
    query, documents = model.inputs.get("query"), model.inputs.get("documents")
    if query is None or query.form != Form.TEXT or query.shape:
        raise MisfitError("a parameter `query: str`")
    if documents is None or documents.form != Form.TEXT or documents.shape != (-1,):
        raise MisfitError("a parameter `documents: list[str]`, of any length")
    if [tensor.form for tensor in model.outputs.values()] == [Form.JSON] and not model.streams:
        (scores,) = model.outputs.values()  # A plain list of numbers travels as JSON.
    else:
        scores = _float_output(model, "score")
    if scores.shape not in ((-1,), (-1, 1)):
        raise MisfitError(f"one score a document, but the output {scores.name!r} has shape {list(scores.shape)}")
    return Roles((query, documents), scores)


def _transcriptions(model: Model) -> Roles:
    audio = model.inputs.get("audio")
    if audio is None or not audio.is_float or audio.shape[:-1] not in ((), (1,), (-1,)):
        raise MisfitError("a parameter `audio`: a float32 tensor or array of shape [samples] or [1, samples]")
    if audio.shape[-1:] != (-1,) or (len(audio.shape) == 1 and model.max_rows):
        raise MisfitError("`audio` of any length: give samples of different lengths")
    return Roles((audio,), _text_output(model))


def _is_text(tensor: Tensor) -> bool:
    return tensor.form == Form.TEXT and len(tensor.shape) <= 1


def _text_output(model: Model) -> Tensor:
    texts = [tensor for tensor in model.outputs.values() if _is_text(tensor) and tensor.name != FINISH_REASON]
    return _choose(texts, "text", "text")


def _float_output(model: Model, name: str) -> Tensor:
    if model.streams:
        raise MisfitError("a run() that returns its result, and does not yield")
    return _choose([tensor for tensor in model.outputs.values() if tensor.is_float], name, "a float tensor or array")


def _choose(candidates: list[Tensor], name: str, what: str) -> Tensor:
    if len(candidates) > 1:
        candidates = [tensor for tensor in candidates if tensor.name == name]
    if not candidates:
        raise MisfitError(f"a result that is {what}, or a dict that has it under {name!r}")
    return candidates[0]


APIS: dict[str, Callable[[Model], Roles]] = {
    "chat": _chat,
    "completions": _completions,
    "embeddings": _embeddings,
    "rerank": _rerank,
    "transcriptions": _transcriptions,
}
