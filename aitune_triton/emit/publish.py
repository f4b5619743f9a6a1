"""Moves proven models into the repository, so that at every moment the old or the new ones serve, whole.

Parts arrive first, then one exchange replaces the entry, then unused parts leave. A part that the present entry uses
cannot be replaced that way, so the same build goes in first under other part names: the bridge.
"""

import ctypes
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ..records.manifest import Manifest, read_versions
from .repository import link
from .staging import locked, remove_abandoned, staging_in
from .versions import kept_versions, our_parts, require_free, require_one_config

_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def publish(
    staged: Path, out: Path, manifest: Manifest, version: int | None, write_bridge: Callable[[Path], Manifest]
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        remove_abandoned(out)
        kept = kept_versions(out, manifest.name, version)
        require_one_config(kept, manifest.interface, manifest.settings.layout)
        builds = [(staged, manifest)]
        in_use = {model for old in read_versions(out / manifest.name) for model in old.models[1:]}
        if in_use.intersection(manifest.models):
            bridge = staged.with_name("bridge")
            builds.insert(0, (bridge, write_bridge(bridge)))
        for folder, build in builds:
            require_free(out, manifest.name, build.models)
            for old in kept:
                shutil.copytree(out / old.folder, folder / old.folder, copy_function=link)
        for folder, build in builds:
            if folder.stat().st_dev == out.stat().st_dev and not out.is_mount():
                _install(folder, out, build, kept)
                continue
            with staging_in(out) as inside:  # No other place is in reach of a rename.
                _install(Path(shutil.copytree(folder, inside / "new")), out, build, kept)


def _install(staged: Path, out: Path, manifest: Manifest, kept: Sequence[Manifest]) -> None:
    retired = Path(tempfile.mkdtemp(dir=staged.parent))
    for model in reversed(manifest.models):
        if os.path.lexists(out / model):
            _exchange(staged / model, out / model, retired / model)
        else:
            (staged / model).rename(out / model)
    for part in our_parts(out, manifest.name) - {model for version in (manifest, *kept) for model in version.models}:
        (out / part).rename(retired / part)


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
