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


def python_to_install(repository: Path, manifests: Sequence[Manifest], release: Release) -> str | None:
    """Returns this Python's version if the image's own would not do for the model, and otherwise None.

    Code that was saved as bytecode loads only in the same version, and an older Python may lack some of the pins.
    """
    ours = "{}.{}".format(*sys.version_info)
    has_bytecode = any(read_json(repository / m.python_folders[0] / SERVING_FILE, Serving).python for m in manifests)
    is_newer = sys.version_info[:2] > tuple(map(int, release.python.split(".")))
    return ours if is_newer or (has_bytecode and ours != release.python) else None


def image_warnings(repository: Path, manifests: Sequence[Manifest], release: Release) -> Iterator[str]:
    """Yields what the user should know before building the image."""
    python = python_to_install(repository, manifests, release)
    if python and not all(manifest.has_workers for manifest in manifests):
        yield (
            f"The model may need Python {python}, and an early release built it to run in Triton's own, which is "
            f"{release.python}. Build it again."
        )
    tied = [(backend, facts) for facts in _plans(manifests) for backend in BACKENDS if backend.name in facts]
    yield from dict.fromkeys(note for backend, facts in tied for note in backend.release_notes(facts, release))
    for manifest in manifests:
        if index := gpu_index(manifest.device):
            yield (
                f"{manifest.name} was built for {manifest.device}, so its container takes {index + 1} GPUs. "
                f"To take one, build with CUDA_VISIBLE_DEVICES={index} and --device cuda."
            )


def tensorrt_versions(manifests: Sequence[Manifest]) -> list[str]:
    """Lists the versions of TensorRT that the plans need, without what a wheel appends to their four numbers."""
    return sorted({".".join(facts["tensorrt"].split(".")[:4]) for facts in _plans(manifests) if "tensorrt" in facts})


def _plans(manifests: Sequence[Manifest]) -> list[Mapping[str, str]]:
    return [built_with for manifest in manifests for built_with in manifest.plans.values()]
