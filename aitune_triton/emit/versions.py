"""Checks what a build may replace in a repository, and that it fits what it has to live beside."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import BadInputError
from ..records.manifest import Manifest, read_versions
from ..runtime.specs import Interface
from ..server.watching import watcher_of
from .configs import header
from .signature import signature_parameters


def our_parts(out: Path, name: str) -> set[str]:
    """Finds an entry's parts, also by their configs' first line, so that the leftovers of a killed build count."""

    def is_ours(folder: Path) -> bool:
        config = folder / "config.pbtxt"
        return config.is_file() and header(folder.name, name).encode() in config.read_bytes().splitlines()[:1]

    listed = {model for manifest in read_versions(out / name) for model in manifest.models}
    return {folder.name for folder in out.glob(f"{name}__*") if folder.name in listed or is_ours(folder)}


def require_free(out: Path, name: str, models: Iterable[str]) -> None:
    ours = our_parts(out, name) | {manifest.name for manifest in read_versions(out / name)}
    for model in models:
        if os.path.lexists(out / model) and model not in ours:
            raise BadInputError(
                f"{out / model} exists, and is not part of a build of {name!r}. Move it, or choose another --name."
            )


def kept_versions(out: Path, name: str, version: int | None) -> list[Manifest]:
    """Returns the versions that a build leaves in place. Without a version, it replaces them all."""
    present = read_versions(out / name)
    kept = [manifest for manifest in present if version not in (None, manifest.version)]
    if len(kept) < len(present) and (url := watcher_of(out)):
        raise BadInputError(
            f"The server at {url} watches {out}, and a running version never changes. "
            f"Add a new one with --model-version {present[-1].version + 1}."
        )
    return kept


def require_same_interface(kept: Iterable[Manifest], interface: Interface) -> None:
    """Refuses a version that would fail the clients of another."""

    def seen_by_clients(side: Interface) -> dict[str, object]:
        return {
            "inputs": sorted((f.name, f.dtype, f.shape, f.optional) for f in side.inputs),
            "outputs": sorted((f.name, f.dtype, f.shape) for f in side.outputs),
            "batching": side.max_batch_size > 0,
            "streaming": side.streams,
            "sequences": side.has_sequences,
            "api": side.api,
            "signature": signature_parameters(side),
        }

    for manifest in kept:
        old, new = seen_by_clients(manifest.interface), seen_by_clients(interface)
        for what in (what for what in old if old[what] != new[what]):
            raise BadInputError(
                f"One name cannot serve version {manifest.version} of {manifest.name!r} and the new one, as they "
                f"differ in their {what}: {old[what]} before, {new[what]} now. Nothing was changed. Choose another "
                "--name, or replace all versions by leaving out --model-version."
            )
