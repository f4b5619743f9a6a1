"""Fills in the `model.py` of a checkpoint's task. Whatever comes from the checkpoint goes in as a quoted literal."""

from typing import Any

from ..errors import BadInputError
from ..templating import render
from . import sentence_modules
from .checkpoint import Checkpoint, require_package
from .request import HubModel, HubTask
from .tasks import choose_task

# For a checkpoint that states no limit. Each is a named constant in the file.
_USUAL_MAX_TOKENS = 512
_USUAL_CONTEXT = 2048


def model_source(model: HubModel) -> str:
    """Gives the text of a `model.py` that serves the checkpoint."""
    checkpoint = Checkpoint(model.location)
    if not model.trust_remote_code and (checkpoint.needs_own_code or sentence_modules.has_foreign_modules(checkpoint)):
        raise BadInputError(
            f"{checkpoint.name} needs its own Python code, which would run on this machine and on the server. "
            "Read it, and if you trust it, give --trust-remote-code."
        )
    template, values = _template_for(checkpoint, choose_task(checkpoint, model.task))
    return render(f"hub/{template}.py.j2", checkpoint=checkpoint.name, trust=model.trust_remote_code, **values)


def _template_for(checkpoint: Checkpoint, task: HubTask) -> tuple[str, dict[str, Any]]:
    """Returns the name of the `model.py` template for a task, and the values for it from the checkpoint's configs."""
    max_tokens = sentence_modules.max_tokens(checkpoint) or _USUAL_MAX_TOKENS
    match task:
        case HubTask.EMBEDDINGS:
            if pooling := sentence_modules.plain_pooling(checkpoint):
                return "embeddings", {"pooling": pooling, "max_tokens": max_tokens}
            return _through_sentence_transformers(checkpoint, task)
        case HubTask.RERANK:
            if activation := sentence_modules.plain_activation(checkpoint):
                return "rerank", {"activation": activation, "max_tokens": max_tokens}
            return _through_sentence_transformers(checkpoint, task)
        case HubTask.CHAT | HubTask.COMPLETIONS:
            context = checkpoint.positions or checkpoint.max_tokens or _USUAL_CONTEXT
            return "generation", {"api": str(task), "context": context, **_sampling_defaults(checkpoint)}
        case HubTask.TEXT_CLASSIFICATION:
            return "text_classification", {"activation": _label_activation(checkpoint), "max_tokens": max_tokens}
        case HubTask.IMAGE_CLASSIFICATION:
            require_package("PIL", "An image classifier", "'aitune-triton[hub]'")
            return "image_classification", {"activation": _label_activation(checkpoint)}
        case HubTask.TRANSCRIPTIONS:
            extractor = checkpoint.read("processor_config.json").get("feature_extractor")
            extractor = extractor or checkpoint.read("preprocessor_config.json")
            return "transcriptions", {
                "sampling_rate": int(_number(extractor, "sampling_rate", 16_000)),
                "is_multilingual": checkpoint.read("generation_config.json").get("is_multilingual", True),
            }


def _through_sentence_transformers(checkpoint: Checkpoint, task: HubTask) -> tuple[str, dict[str, Any]]:
    require_package("sentence_transformers", checkpoint.name, "sentence-transformers")
    return f"{task}_by_library", {}


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    """Gives the settings that `generate()` would take from the checkpoint."""
    settings = checkpoint.read("generation_config.json")
    temperature = _number(settings, "temperature", 1) if settings.get("do_sample") else 0.0
    return {"temperature": temperature, "top_p": _number(settings, "top_p", 1)}


def _label_activation(checkpoint: Checkpoint) -> str | None:
    """Gives the function from logits to scores, as Transformers' pipelines choose it."""
    problem = checkpoint.config.get("problem_type")
    if problem == "regression":
        return None
    return "sigmoid" if problem == "multi_label_classification" or checkpoint.label_count == 1 else "softmax"


def _number(settings: dict[str, Any], key: str, default: float) -> float:
    value = default if settings.get(key) is None else settings[key]
    if type(value) not in (int, float) or not 0 <= value < 1e9:
        raise BadInputError(f"The checkpoint's {key} must be a number, not {str(value)[:100]!r}.")
    return float(value)
