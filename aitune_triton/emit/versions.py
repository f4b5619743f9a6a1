"""What a build may replace in a repository, and what it has to live beside."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import BadInputError
from ..records.manifest import Manifest, read_versions
from ..records.options import Layout
from ..runtime.specs import Interface
from .configs import header


def our_parts(out: Path, name: str) -> set[str]:
    """By the first line of their configs, so that the leftovers of a killed build count too."""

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
    """Without a version, a build replaces them all."""
    kept = [manifest for manifest in read_versions(out / name) if version not in (None, manifest.version)]
    if ensemble := next((manifest for manifest in kept if manifest.settings.layout == Layout.ENSEMBLE), None):
        raise _cannot_share(ensemble, "it is an ensemble, whose one config names one set of parts")
    return kept


def require_one_config(kept: Iterable[Manifest], interface: Interface, layout: Layout) -> None:
    def seen_by_clients(side: Interface) -> dict[str, object]:
        return {
            "inputs": sorted((f.name, f.dtype, f.shape, f.optional) for f in side.inputs),
            "outputs": sorted((f.name, f.dtype, f.shape) for f in side.outputs),
            "largest batch": side.max_batch_size,
            "streaming": side.streams,
            "merging of requests": side.merges,
        }

    for manifest in kept:
        if layout == Layout.ENSEMBLE:
            raise _cannot_share(manifest, "the new one would be an ensemble, whose one config names one set of parts")
        old, new = seen_by_clients(manifest.interface), seen_by_clients(interface)
        for what in (what for what in old if old[what] != new[what]):
            raise _cannot_share(manifest, f"they differ in their {what}: {old[what]} before, {new[what]} now")


def _cannot_share(old: Manifest, reason: str) -> BadInputError:
    return BadInputError(
        f"One config cannot serve version {old.version} of {old.name!r} and the new one: {reason}. Nothing was "
        "changed. Choose another --name, or replace it by leaving out --model-version. A first build with "
        "--model-version 1 leaves room for later ones."
    )
