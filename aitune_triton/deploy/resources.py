"""What a container needs of its node."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..records.configs import instances_of
from ..records.manifest import Manifest
from ..runtime.specs import WEIGHTS_FOLDER
from ..runtime.values.device_names import gpu_index
from ..runtime.values.limits import MAX_REQUEST_BYTES
from .requirements import has_gateway

_MIB = 1 << 20
_TRITON_BYTES, _TRITON_BYTES_ON_GPU, _RELAY_BYTES = 256 * _MIB, 1024 * _MIB, 64 * _MIB
# At rest, and the copies that it makes of the requests that it may hold.
_GATEWAY_BYTES, _GATEWAY_PEAK_BYTES = 128 * _MIB, 1536 * _MIB
_USUAL_THREADS, _MAX_REQUESTED_CORES = 2, 8


@dataclass(frozen=True)
class Resources:
    """Requests are for loads like the samples. Limits cost nothing until they are used, and cover the largest."""

    requested_cores: int
    most_cores: int
    requested_mib: int
    most_mib: int
    shared_mib: int
    gpus: int
    gpu_product: str | None
    """Of the GPU that plans are tied to, as NVIDIA's GPU Feature Discovery labels a node."""


def resources_for(repository: Path, manifests: Sequence[Manifest], worker_bytes: int) -> Resources:
    """Works out a container's requests and limits. `worker_bytes` is the peak of one that answered the samples."""
    indices = [index for manifest in manifests if (index := gpu_index(manifest.device)) is not None]
    folders = [repository / folder for manifest in manifests for folder in manifest.python_folders]
    workers = sum(instances_of(folder.parent) for folder in folders)
    usual_shared = sum(manifest.shared_memory_bytes for manifest in manifests)
    # The largest request crosses /dev/shm, and so does its answer.
    shared = usual_shared + 2 * MAX_REQUEST_BYTES * workers
    memory = usual_shared + (_TRITON_BYTES_ON_GPU if indices else _TRITON_BYTES)
    memory += workers * (worker_bytes + _RELAY_BYTES) + sum(_graph_bytes(repository, m) for m in manifests)
    memory += _GATEWAY_BYTES if has_gateway(manifests) else 0
    peak = 2 * (memory + shared)  # A worker holds its own copy of what is shared.
    peak += _GATEWAY_PEAK_BYTES if has_gateway(manifests) else 0
    cores = max(_cores(repository, manifest) for manifest in manifests)
    gpu = next((built_with["gpu"] for manifest in manifests for built_with in manifest.plans.values()), None)
    return Resources(
        # No node has all its cores to give, and the build may have used all of a large one's.
        requested_cores=min(math.ceil(cores / 2), _MAX_REQUESTED_CORES),
        most_cores=cores,
        requested_mib=math.ceil(memory / _MIB),
        most_mib=math.ceil(peak / _MIB),
        shared_mib=math.ceil(shared / _MIB),
        gpus=max(indices, default=-1) + 1,
        gpu_product=gpu and re.sub(r"[^A-Za-z0-9_.-]", "", gpu.rpartition(" (")[0].replace(" ", "-")),
    )


def _cores(repository: Path, manifest: Manifest) -> int:
    threads = manifest.settings.threads if manifest.device == "cpu" else 0
    return max(instances_of(repository / model) for model in manifest.models) * (threads or _USUAL_THREADS)


def _graph_bytes(repository: Path, manifest: Manifest) -> int:
    """Estimates the graphs' memory: twice their files for each instance, as loading repacks the weights."""
    python_models = {Path(folder).parts[0] for folder in manifest.python_folders}
    # The first folder is that of formats 1 and 2.
    own_graphs = [("graphs",), (WEIGHTS_FOLDER,)] if manifest.settings.in_process else [("graphs",)]
    return sum(
        2 * (repository / name).stat().st_size * instances_of(repository / model)
        for name in manifest.checksums
        if (model := Path(name).parts[0]) not in python_models or Path(name).parts[2:3] in own_graphs
    )
