"""Why a repository might not start in NVIDIA's image, as far as that shows before the image is built."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..backends.table import BACKENDS
from ..records.manifest import Manifest
from ..records.releases import Release
from ..runtime.specs import SERVING_FILE, Serving
from ..runtime.values.device_names import gpu_index
from ..runtime.values.storage import read_json


def image_warnings(repository: Path, manifests: Sequence[Manifest], release: Release) -> Iterator[str]:
    needed = {read_json(repository / m.python_folders[0] / SERVING_FILE, Serving).python for m in manifests}
    for python in sorted(filter(None, needed - {release.python})):
        yield (
            f"The saved model holds code compiled by Python {python}, and Triton {release.name} has Python "
            f"{release.python}, which will refuse it. Build with that Python, or inside the image."
        )
    if tuple(map(int, release.python.split("."))) < sys.version_info[:2]:
        yield f"Triton {release.name} has the older Python {release.python}, for which some pins may not exist."
    tied = [(backend, facts) for facts in _plans(manifests) for backend in BACKENDS if backend.name in facts]
    yield from dict.fromkeys(note for backend, facts in tied for note in backend.release_notes(facts, release))
    for manifest in manifests:
        if index := gpu_index(manifest.device):
            yield (
                f"{manifest.name} was built for {manifest.device}, so its container takes {index + 1} GPUs. "
                f"To take one, build with CUDA_VISIBLE_DEVICES={index} and --device cuda."
            )


def tensorrt_versions(manifests: Sequence[Manifest]) -> list[str]:
    """Those that the image must have, without what a wheel appends to their four numbers."""
    return sorted({".".join(facts["tensorrt"].split(".")[:4]) for facts in _plans(manifests) if "tensorrt" in facts})


def _plans(manifests: Sequence[Manifest]) -> list[Mapping[str, str]]:
    return [built_with for manifest in manifests for built_with in manifest.plans.values()]
