"""What a build leaves in a repository to describe it."""

from dataclasses import dataclass
from pathlib import Path

from ..comparison import Tolerance
from ..errors import BadInputError
from ..runtime.specs import Interface
from ..runtime.storage import FormatError, read_json

VERSION_FOLDER = "1"
MANIFEST_FILE = "aitune-manifest.json"
CALLS_FILE = "aitune-calls.npz"


@dataclass(frozen=True)
class Manifest:
    name: str
    layout: str
    models: tuple[str, ...]
    """The entry and all its parts."""
    interface: Interface
    tolerance: Tolerance
    triton_release: str
    plans: dict[str, dict[str, str]]
    """By model, the TensorRT version and the GPU that its plan is tied to."""
    accept_file: str | None
    """The copy of the user's file that defines `accept`, from the repository's root."""
    checksums: dict[str, str]
    """The SHA-256 of each file, by its path from the repository's root."""


def read_manifest(model_folder: Path) -> Manifest | None:
    path = model_folder / VERSION_FOLDER / MANIFEST_FILE
    try:
        return read_json(path, Manifest) if path.is_file() else None
    except FormatError as error:
        raise BadInputError(str(error)) from error


def read_manifests(repository: Path) -> list[Manifest]:
    return [manifest for folder in sorted(repository.iterdir()) if (manifest := read_manifest(folder))]
