"""Fetches and reads the small files that describe a checkpoint. It loads no weights, and runs none of its code."""

import importlib.util
import json
from pathlib import Path
from typing import Any, TypeGuard

from ..errors import BadInputError, MissingError, require_sound_storage, summarize

_DESCRIPTIONS = ["*config*.json", "modules.json", "chat_template.*"]
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
# A tokenizer that has no limit is saved with 1e30.
_MAX_REAL_LENGTH = 10**9


class Checkpoint:
    """The description of one checkpoint."""

    def __init__(self, location: str | Path) -> None:
        require_package("transformers", "A hub model", "'aitune-triton[hub]'")
        self.name = str(location)
        self.folder = location if isinstance(location, Path) else _download_description(location)
        if not self.has("config.json") and not self.has("modules.json"):
            raise BadInputError(
                f"{self.name} has no config.json, so it is not a Transformers checkpoint. Write a model.py for it."
            )
        self.config = self.read("config.json")
        self.tokenizer_config = self.read("tokenizer_config.json")

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read(self, file: str) -> dict[str, Any]:
        """Gives the object in a JSON file, or an empty one if there is no such file."""
        content = self.read_any(file) if self.has(file) else {}
        if not isinstance(content, dict):
            raise BadInputError(f"{file} of {self.name} must hold a JSON object.")
        return content

    def read_any(self, file: str) -> Any:
        try:
            return json.loads((self.folder / file).read_text(encoding="utf-8"))
        except (ValueError, RecursionError) as error:
            raise BadInputError(f"{file} of {self.name} is not JSON: {error}.") from None

    @property
    def architecture(self) -> str:
        """Gives the class that saved it, such as BertForSequenceClassification."""
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def label_count(self) -> int:
        # Transformers saves no labels where there are two with its default names.
        return len(self.config.get("id2label") or ()) or int(self.config.get("num_labels", 2))

    @property
    def has_chat_template(self) -> bool:
        return self.has("chat_template.jinja") or bool(self.tokenizer_config.get("chat_template"))

    @property
    def positions(self) -> int | None:
        """Gives the number of positions that the network has, if it says."""
        config = self.config.get("text_config") or self.config
        return next(filter(_is_length, map(config.get, _POSITION_KEYS)), None)

    @property
    def max_tokens(self) -> int | None:
        """Gives the most tokens that both the tokenizer and the network take, if either says."""
        limits = (self.positions, self.tokenizer_config.get("model_max_length"))
        return min((limit for limit in limits if _is_length(limit)), default=None)

    @property
    def needs_own_code(self) -> bool:
        """Tells whether it brings a network that Transformers lacks. Many still bring one that it has since gained."""
        if not self.config.get("auto_map"):
            return False
        transformers = importlib.import_module("transformers")
        is_known = self.config.get("model_type") in transformers.CONFIG_MAPPING
        return not (is_known and hasattr(transformers, self.architecture))


def require_package(module: str, needed_by: str, requirement: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingError(f"{needed_by} needs {module}. Run: pip install {requirement}")


def _is_length(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 < value < _MAX_REAL_LENGTH


def _download_description(name: str) -> Path:
    """Fetches all of the files or fails: asked for one by one, a failed download would look like a missing file."""
    hub = importlib.import_module("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=_DESCRIPTIONS))
    except hub.errors.HFValidationError:
        raise BadInputError(f"{name!r} is neither a folder nor a name on the hub, such as hf:ORG/NAME.") from None
    except OSError as error:
        require_sound_storage(error)
        raise BadInputError(
            f"{name} cannot be fetched from the hub ({summarize(error)}). Check its name and the network. "
            "A private or gated model needs `hf auth login`."
        ) from None
