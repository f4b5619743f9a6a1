"""Decides what a checkpoint is served for."""

from ..errors import BadInputError
from . import sentence_modules
from .checkpoint import Checkpoint
from .request import HubTask

_SENTENCE_TASKS = {"SentenceTransformer": HubTask.EMBEDDINGS, "CrossEncoder": HubTask.RERANK}


def choose_task(checkpoint: Checkpoint, asked: HubTask | None) -> HubTask:
    """Gives the task that was asked for, or else the usual one. Refuses one that the weights were not trained for."""
    usual, others = _trained_tasks(checkpoint)
    possible = [task for task in (usual, *others) if task]
    described = (
        f"{checkpoint.name} is a {sentence_modules.model_type(checkpoint) or checkpoint.architecture or 'model'}"
    )
    if not possible:
        raise BadInputError(f"{described}, which is none of the known kinds ({', '.join(HubTask)}). Write a model.py.")
    task = asked or usual
    if task is None or task not in possible:
        problem = f"which cannot serve {asked}" if asked else "which does not say what it is for"
        raise BadInputError(f"{described}, {problem}. Give --task {' or '.join(possible)}, or write a model.py.")
    return task


def _trained_tasks(checkpoint: Checkpoint) -> tuple[HubTask | None, tuple[HubTask, ...]]:
    """Gives the task to take unasked, if there is one, and the others that the checkpoint has weights for."""
    architecture = checkpoint.architecture
    is_classifier = architecture.endswith("ForSequenceClassification")
    if model_type := sentence_modules.model_type(checkpoint):
        if model_type == "CrossEncoder" and is_classifier and checkpoint.label_count > 1:
            return None, ()  # It has several scores for a pair of texts, which no task describes.
        return _SENTENCE_TASKS.get(model_type), ()
    if architecture == "WhisperForConditionalGeneration":
        return HubTask.TRANSCRIPTIONS, ()
    if is_classifier and checkpoint.label_count == 1:
        return HubTask.RERANK, (HubTask.TEXT_CLASSIFICATION,)
    if is_classifier:
        return HubTask.TEXT_CLASSIFICATION, ()
    if architecture.endswith("ForImageClassification"):
        return HubTask.IMAGE_CLASSIFICATION, ()
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return (HubTask.CHAT, (HubTask.COMPLETIONS,)) if checkpoint.has_chat_template else (HubTask.COMPLETIONS, ())
    if architecture.endswith(("Model", "ForMaskedLM")) and "vocab_size" in checkpoint.config:
        # It names no pooling, and a wrong guess would give vectors that look right.
        return None, (HubTask.EMBEDDINGS,)
    return None, ()
