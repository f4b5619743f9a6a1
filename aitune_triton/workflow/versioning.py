"""The `versions` job: switches between the versions of an entry, and removes them."""

import logging
from collections.abc import Collection
from pathlib import Path

from ..emit.staging import locked
from ..emit.switching import keep_own_configs, remove_version, serve_only, served_with, switch
from ..errors import BadInputError, CheckFailedError
from ..records.configs import served_versions
from ..records.manifest import PART_VERSION, Manifest, read_versions
from ..server.watching import wait_until_loaded, wait_until_unused, watcher_of
from ..validate.integrity import require_unchanged
from .verifying import version_numbered

logger = logging.getLogger(__name__)


def change_versions(repository: Path, name: str, current: int | None, pruned: Collection[int]) -> None:
    """Returns only once the server that watches the repository, if there is one, has followed."""
    entry = repository / name
    with locked(repository):
        chosen = [version_numbered(repository, name, current)] if current else served_versions(entry)[-1:]
        unwanted = [version_numbered(repository, name, version) for version in set(pruned)]
        if chosen and chosen[0] in unwanted:
            raise BadInputError(f"Version {chosen[0].version} is the current one. --switch to another to prune it.")
        url = watcher_of(repository)
        if current:
            wanted = [manifest for manifest in read_versions(entry) if manifest not in unwanted]
            _switch(repository, served_with(chosen[0], wanted), url)
        if unwanted:
            _prune(repository, unwanted, url)
    if not url:
        logger.info("No `serve --watch` runs on this repository. A server sees the change when it next loads it.")


def _switch(repository: Path, served: list[Manifest], url: str | None) -> None:
    entry = repository / served[0].name
    require_unchanged(repository, served)
    if url:  # A glue would load without its parts, and then fail.
        wait_until_loaded(url, {part: [int(PART_VERSION)] for manifest in served for part in manifest.models[1:]})
    before = served_versions(entry)
    keep_own_configs(entry)
    switch(entry, served)
    if url:
        try:
            wait_until_loaded(url, {entry.name: [manifest.version for manifest in served]})
        except CheckFailedError as error:
            switch(entry, before)
            raise CheckFailedError(f"{error}\nThe switch was undone.") from None


def _prune(repository: Path, unwanted: list[Manifest], url: str | None) -> None:
    entry = repository / unwanted[0].name
    served = [manifest for manifest in served_versions(entry) if manifest not in unwanted]
    serve_only(entry, served)
    if url:  # Requests that are still at work need their parts.
        wait_until_loaded(url, {entry.name: [manifest.version for manifest in served]})
        for manifest in unwanted:
            wait_until_unused(repository / manifest.folder)
    for manifest in unwanted:
        remove_version(repository, manifest)
