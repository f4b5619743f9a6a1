"""Works out how a repository is stopped."""

from collections.abc import Sequence
from pathlib import Path

from ..records.manifest import Manifest, format_of
from .upkeep.draining import LONGEST_SECONDS, PATIENCE_SECONDS, DrainPlan

_FIRST_FORMAT_THAT_DRAINS = 3


def drain_plan(repository: Path, manifests: Sequence[Manifest], has_other_models: bool = False) -> DrainPlan:
    """Returns whether the models can finish their own work when Triton stops, and how long they get."""
    time_limit = max((manifest.settings.time_limit for manifest in manifests), default=0)
    all_drain = all(format_of(repository, manifest) >= _FIRST_FORMAT_THAT_DRAINS for manifest in manifests)
    return DrainPlan(all_drain and not has_other_models, min(time_limit + PATIENCE_SECONDS, LONGEST_SECONDS))
