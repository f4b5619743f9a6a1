"""Moves proven models into the repository, so that at every moment the old or the new ones serve, whole.

Parts arrive first, then one step replaces the entry or adds a version to it, then unused parts leave. A part that the
present entry uses cannot be replaced that way, so the same build goes in first under other part names: the bridge.
"""

import ctypes
import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from ..errors import CheckFailedError
from ..records.configs import served_versions
from ..records.manifest import MANIFEST_FILE, Manifest, read_versions
from ..runtime.values.storage import write_json
from ..server.watching import watcher_of
from .repository import link
from .staging import locked, remove_abandoned, staging_in
from .switching import (
    add_version,
    describe_versions,
    keep_own_configs,
    prepare_for_watching,
    serve_only,
    served_with,
    switch,
    view_of,
)
from .versions import kept_versions, our_parts, require_free, require_same_interface

logger = logging.getLogger(__name__)

StartServer = Callable[[Path], AbstractContextManager[object]]

_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def publish(
    staged: Path,
    out: Path,
    manifest: Manifest,
    version: int | None,
    write_bridge: Callable[[Path], Manifest],
    start_server: StartServer,
) -> None:
    """Puts a build into `out`. With a `version` the others are kept, and `start_server` tries them beside it."""
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        remove_abandoned(out)
        kept = kept_versions(out, manifest.name, version)
        require_same_interface(kept, manifest.interface)
        builds = [(staged, manifest)]
        in_use = {model for old in read_versions(out / manifest.name) for model in old.models[1:]}
        if in_use.intersection(manifest.models):
            bridge = staged.with_name("bridge")
            builds.insert(0, (bridge, write_bridge(bridge)))
        for _, build in builds:
            require_free(out, manifest.name, build.models)
        if not _loads_with_others(staged, out, manifest, kept, start_server):
            builds = [(folder, replace(build, serves_alone=True)) for folder, build in builds]
            for folder, build in builds:
                write_json(folder / build.folder / MANIFEST_FILE, build)
        for folder, build in builds:
            if folder.stat().st_dev == out.stat().st_dev and not out.is_mount():
                _install(folder, out, build, kept)
                continue
            with staging_in(out) as inside:  # No other place is in reach of a rename.
                _install(Path(shutil.copytree(folder, inside / "new")), out, build, kept)
        if kept:
            states = "\n".join(describe_versions(out / manifest.name))
            logger.info("%s\n`aitune-triton versions --switch N` makes another version the current one.", states)


def _loads_with_others(
    staged: Path, out: Path, new: Manifest, kept: Sequence[Manifest], start_server: StartServer
) -> bool:
    """Tries the versions that would share a config, as the warm-up of one may fail in another."""
    versions = sorted([*kept, new], key=lambda manifest: manifest.version)
    together = served_with(versions[-1], versions)
    if len(together) == 1 or new not in together:
        return True
    try:
        with view_of([(staged if each is new else out, each) for each in together]) as view, start_server(view):
            return True
    except CheckFailedError as error:
        logger.warning(
            "Warning: version %s is served alone, as it does not load with the others. %s", new.version, error
        )
        return False


def _install(staged: Path, out: Path, manifest: Manifest, kept: Sequence[Manifest]) -> None:
    retired = Path(tempfile.mkdtemp(dir=staged.parent))
    if watcher_of(out):
        prepare_for_watching(staged, manifest.name)
    adds_a_version = bool(kept) and not (out / manifest.folder).exists()
    if kept and not adds_a_version:
        _stage_with_other_versions(staged, out, manifest, retired)
    for model in reversed(manifest.models):
        if model == manifest.name and adds_a_version:
            _add_version(staged, out, manifest)
        elif os.path.lexists(out / model):
            _exchange(staged / model, out / model, retired / model)
        else:
            (staged / model).rename(out / model)
    for part in our_parts(out, manifest.name) - {model for version in (manifest, *kept) for model in version.models}:
        (out / part).rename(retired / part)


def _add_version(staged: Path, out: Path, manifest: Manifest) -> None:
    """Leaves the other versions' files alone. A server that watches gets the new one only when it is told to switch."""
    entry = out / manifest.name
    current = served_versions(entry)[-1:]
    serve_only(entry, served_versions(entry))  # Or Triton would take the highest number, as soon as it is there.
    add_version(entry, staged / manifest.name, manifest)
    if not watcher_of(out):
        keep_own_configs(entry)
        switch(entry, served_with(max([*current, manifest], key=lambda each: each.version), read_versions(entry)))


def _stage_with_other_versions(staged: Path, out: Path, manifest: Manifest, scratch: Path) -> None:
    """Makes the staged entry a copy of the present one, in which one version is replaced."""
    entry, new = staged / manifest.name, scratch / "new entry"
    entry.rename(new)
    shutil.copytree(out / manifest.name, entry, copy_function=link)
    current = max(each.version for each in (*served_versions(entry), manifest))
    keep_own_configs(entry)
    shutil.rmtree(staged / manifest.folder)
    add_version(entry, new, manifest)
    versions = {each.version: each for each in read_versions(entry)}
    switch(entry, served_with(versions[current], list(versions.values())))


def _exchange(new: Path, old: Path, spare: Path) -> None:
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename and rename(_CURRENT_FOLDER, bytes(new), _CURRENT_FOLDER, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    if rename and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), str(old))
    # NFS and some others have no exchange. There the model is absent between two renames.
    try:
        old.rename(spare)
        new.rename(old)
    finally:
        if not old.exists():
            spare.rename(old)
