"""The results of a build, as `report.json` holds them."""

from dataclasses import dataclass
from typing import Any

from ..comparison import Tolerance
from ..runtime.specs import Field
from .tuning import Attempt


@dataclass(frozen=True)
class ServedModel:
    name: str
    backend: str
    module: str | None
    candidate: str | None
    max_batch_size: int
    why_not_merged: str | None


@dataclass(frozen=True)
class Validation:
    requests: int
    refused: tuple[str, ...]
    """Probes beyond the samples that the server refused, as it may."""
    failures: tuple[str, ...]
    largest_error: float
    executions: dict[str, int]


@dataclass(frozen=True)
class Load:
    """What perf_analyzer measured with this many clients."""

    concurrency: int
    throughput: float
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    stable: bool


@dataclass(frozen=True)
class Report:
    name: str
    repository: str
    failure: str | None
    """Why the repository was not published; None if it was."""
    layout: str
    layout_reason: str
    triton_release: str
    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]
    modules: tuple[dict[str, Any], ...]
    attempts: tuple[Attempt, ...]
    left_in_pytorch: dict[str, str]
    models: tuple[ServedModel, ...]
    tolerance: Tolerance
    uses_accept: bool
    validation: Validation | None
    performance: tuple[Load, ...]
    server: str
    notes: tuple[str, ...]
    seconds: dict[str, float]
    versions: dict[str, str]
    hardware: dict[str, str]
