"""Holds a repository's files to the checksums of its build."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import CheckFailedError
from ..host.files import file_digest
from ..records.manifest import Manifest

_MOST_SHOWN = 10


def require_unchanged(repository: Path, manifests: Sequence[Manifest], but_for_configs: bool = False) -> None:
    digests: dict[str, set[str]] = {}
    for manifest in manifests:  # Versions share the entry's config, which the last build wrote.
        for name, digest in manifest.checksums.items():
            digests.setdefault(name, set()).add(digest)
    damage = []
    for name, known in digests.items():
        if not (repository / name).is_file():
            damage.append(f"{name} is missing")
        elif file_digest(repository / name) not in known and not (but_for_configs and name.endswith("/config.pbtxt")):
            damage.append(f"{name} has changed since the build")
    if damage:
        raise CheckFailedError("\n  ".join(["The repository is not as it was built:", *damage[:_MOST_SHOWN]]))
