"""Works out how to tell that a repository has answered all that it accepted."""

import base64
from collections.abc import Sequence
from pathlib import Path

from ..records.configs import instances_of
from ..records.example_request import example_request
from ..records.manifest import CALLS_FILE, Manifest
from ..records.stored_calls import read_calls
from .upkeep.draining import LONGEST_SECONDS, PATIENCE_SECONDS, DrainPlan, LastRequest


def drain_plan(repository: Path, manifests: Sequence[Manifest], has_other_models: bool = False) -> DrainPlan:
    asked = [manifest for manifest in manifests if not manifest.interface.streams]
    is_single = all(instances_of(repository / model) == 1 for manifest in manifests for model in manifest.models)
    overlaps = any(manifest.interface.streams or manifest.settings.interleaves for manifest in manifests)
    time_limit = max((manifest.settings.time_limit for manifest in asked), default=0)
    return DrainPlan(
        tuple(_last_request(repository, manifest) for manifest in asked),
        answers_in_order=is_single and not overlaps and not has_other_models,
        seconds=min(time_limit + PATIENCE_SECONDS, LONGEST_SECONDS),
    )


def _last_request(repository: Path, manifest: Manifest) -> LastRequest:
    example = example_request(read_calls(repository / manifest.folder / CALLS_FILE), manifest.interface)
    assert example is not None
    return LastRequest(
        f"/v2/models/{manifest.name}/versions/{manifest.version}/{example.endpoint}",
        {} if example.json_length is None else {"Inference-Header-Content-Length": str(example.json_length)},
        base64.b64encode(example.body).decode(),
    )
