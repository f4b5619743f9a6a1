"""Holds a repository's files to the checksums of its build."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ..errors import CheckFailedError
from ..host.files import file_digest
from ..records.configs import forms_as_built
from ..records.manifest import Manifest, read_versions

_MAX_SHOWN = 10


def require_unchanged(repository: Path, manifests: Sequence[Manifest]) -> None:
    """Raises if a file is missing or has changed since the build. An operator may edit the configs."""
    damage = []
    for name, known in _digests(manifests).items():
        if not (repository / name).is_file():
            damage.append(f"{name} is missing")
        elif not _is_config(name) and file_digest(repository / name) not in known:
            damage.append(f"{name} has changed since the build")
    if damage:
        raise CheckFailedError("\n  ".join(["The repository is not as it was built:", *damage[:_MAX_SHOWN]]))


def edited_configs(repository: Path, manifests: Sequence[Manifest]) -> list[str]:
    """Lists the configs that differ from their build's in more than the choice of versions."""
    known = _digests([version for name in {m.name for m in manifests} for version in read_versions(repository / name)])
    edited = []
    for name in _digests(manifests):
        if _is_config(name) and (repository / name).is_file():
            config = (repository / name).read_bytes()
            if known[name].isdisjoint(hashlib.sha256(form).hexdigest() for form in (config, *forms_as_built(config))):
                edited.append(name)
    return edited


def _is_config(name: str) -> bool:
    return name.partition("/")[2] == "config.pbtxt"


def _digests(manifests: Sequence[Manifest]) -> dict[str, set[str]]:
    digests: dict[str, set[str]] = {}
    for manifest in manifests:  # The entry's config may be that of any version.
        for name, digest in manifest.checksums.items():
            digests.setdefault(name, set()).add(digest)
    return digests
