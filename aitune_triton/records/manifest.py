"""What a build leaves in a repository to describe it. Each version of an entry model has its own."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..errors import BadInputError
from ..runtime.specs import Interface, Needs
from ..runtime.values.storage import FormatError, read_json
from .settings import ServingSettings
from .tolerance import Tolerance

T = TypeVar("T")
MANIFEST_FILE = "aitune-manifest.json"
CALLS_FILE = "aitune-calls.npz"
HELD_OUT_FILE = "aitune-held-out.npz"
REPORT_FILE = "aitune-report.json"
OWN_CONFIG_FOLDER = "aitune-config"
"""In a version's folder, once there are several: its own config and warm-up data."""
WATCHER_FILE = ".aitune-watcher"
"""In the root of a repository, while `serve --watch` runs on it."""
COPY_SIGN = "copied-by-aitune-triton"
"""In each folder that `package` writes."""
EMBEDDED_CONFIG = "embedded"
"""Under this name in `configs/`, a model has the config for the embedded server, if that cannot read the usual one."""
PART_VERSION = "1"
"""Each version of an entry has parts of its own, so a part has only this one."""


@dataclass(frozen=True)
class Manifest:
    """One version of an entry model."""

    name: str
    version: int
    models: tuple[str, ...]
    """The entry and all its parts."""
    interface: Interface
    settings: ServingSettings
    tolerance: Tolerance
    triton_release: str
    device: str
    plans: dict[str, dict[str, str]]
    """By model, the TensorRT version and the GPU that its plan is tied to."""
    python_folders: tuple[str, ...]
    """The version folders of its Python models. Like all paths here, from the repository's root."""
    accept_file: str | None
    """The copy of the user's file that defines `accept`."""
    libraries: dict[str, str]
    """The versions of the distributions that the build had imported."""
    shared_memory_bytes: int
    checksums: dict[str, str]
    """The SHA-256 of each file."""
    has_workers: bool = False
    """The user's code runs in processes of its own, and so need not share NumPy 1.x with Triton's."""
    needs: dict[str, Needs] = field(default_factory=dict)
    """By model, the machine that its compiled code runs on. A glue can do without such a model."""
    is_gated: bool = False
    """`accuracy_gate` judges the values, in place of the tolerance."""
    gate_file: str | None = None
    """The copy of the user's file that defines it, if its samples are stored too."""
    serves_alone: bool = False
    """It failed to load under one config with the other versions."""
    weights_digest: str = ""
    """Of the model's parameters and buffers. It is the same for every build of one checkpoint."""
    weights_origins: tuple[str, ...] = ()
    """The files that `load_model()` read, and the hub checkpoints, as `hf:ORG/NAME@REVISION`."""

    @property
    def folder(self) -> Path:
        return Path(self.name, str(self.version))


def read_stored(path: Path, cls: type[T]) -> T:
    try:
        return read_json(path, cls)
    except FormatError as error:
        raise BadInputError(str(error)) from error


def read_versions(model_folder: Path) -> list[Manifest]:
    """Returns the manifests of an entry's versions, the oldest first.

    A copy of our folder under another name is the user's, not ours, and gives none.
    """
    manifests = [read_stored(path, Manifest) for path in model_folder.glob(f"*/{MANIFEST_FILE}")]
    return sorted((m for m in manifests if m.name == model_folder.name), key=lambda manifest: manifest.version)


def format_of(repository: Path, manifest: Manifest) -> int:
    """Returns the format in which a version was built, which is that of its copy of the runtime too."""
    return int(json.loads((repository / manifest.folder / MANIFEST_FILE).read_bytes())["format_version"])


def read_manifests(repository: Path) -> list[Manifest]:
    return [manifest for folder in sorted(repository.iterdir()) for manifest in read_versions(folder)]
