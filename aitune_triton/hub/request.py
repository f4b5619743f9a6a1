"""What the user asks for when they name a checkpoint instead of a `model.py`."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..runtime.values.named import Named

HUB_PREFIX = "hf:"


class HubTask(Named):
    """What a checkpoint is served for."""

    EMBEDDINGS = "embeddings"
    RERANK = "rerank"
    CHAT = "chat"
    COMPLETIONS = "completions"
    TEXT_CLASSIFICATION = "text-classification"
    IMAGE_CLASSIFICATION = "image-classification"
    TRANSCRIPTIONS = "transcriptions"


@dataclass(frozen=True)
class HubModel:
    """A checkpoint, and how it is to be served."""

    location: str | Path
    """Its name on the hub, or the absolute path of its folder."""
    task: HubTask | None = None
    """None: its files decide."""
    trust_remote_code: bool = False

    @property
    def entry_name(self) -> str:
        """Gives the last part of its name, in the letters that Triton allows."""
        return re.sub(r"[^A-Za-z0-9_.-]+", "_", Path(self.location).name).lstrip(".-")[:100] or "model"
