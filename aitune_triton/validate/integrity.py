"""Holds a repository's files to the checksums of its build."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import CheckFailedError
from ..host.files import file_digest
from ..records.manifest import Manifest

_MOST_SHOWN = 10


def require_unchanged(repository: Path, manifests: Sequence[Manifest]) -> None:
    """An operator may edit the configs."""
    damage = []
    for name, known in _digests(manifests).items():
        if not (repository / name).is_file():
            damage.append(f"{name} is missing")
        elif not _is_config(name) and file_digest(repository / name) not in known:
            damage.append(f"{name} has changed since the build")
    if damage:
        raise CheckFailedError("\n  ".join(["The repository is not as it was built:", *damage[:_MOST_SHOWN]]))


def edited_configs(repository: Path, manifests: Sequence[Manifest]) -> list[str]:
    present = {name: known for name, known in _digests(manifests).items() if (repository / name).is_file()}
    return [name for name, known in present.items() if _is_config(name) and file_digest(repository / name) not in known]


def _is_config(name: str) -> bool:
    return name.partition("/")[2] == "config.pbtxt"


def _digests(manifests: Sequence[Manifest]) -> dict[str, set[str]]:
    digests: dict[str, set[str]] = {}
    for manifest in manifests:  # Versions share the entry's config, which the last build wrote.
        for name, digest in manifest.checksums.items():
            digests.setdefault(name, set()).add(digest)
    return digests
