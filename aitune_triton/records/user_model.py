"""The user's model, as it was loaded."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..runtime.accuracy_gate import AccuracyGate
from ..runtime.pipeline import Pipeline
from .source import UserFiles


@dataclass(frozen=True)
class UserModel:
    """A loaded `model.py`, or a live object with its functions."""

    pipeline: Pipeline
    samples: Iterable[Any]
    dynamic_shapes: Any = None
    accept: Callable[[Any, Any], Any] | None = None
    source: Callable[[], UserFiles] | None = None
    """Lists the files used so far. None for a live object."""
    namespaces: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """The globals of the user's files."""
    notes: tuple[str, ...] = ()
    load_arguments: Mapping[str, str] = field(default_factory=dict)
    """What `--set` gave."""
    accuracy_gate: AccuracyGate | None = None
    batch_requests: bool = False
    """The user's claim that their Python treats rows independently."""
    api: str | None = None
    sampling_rate: int | None = None
