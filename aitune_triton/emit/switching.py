"""Chooses the versions of an entry that Triton serves.

Triton has one config for all versions of a model. So each version keeps its own, with its warm-up data, and switching
puts those in place, with a `version_policy` that names it. Older glues are served beside it under that config; the
rest wait on disk. A version keeps them in its own folder, as any change elsewhere makes Triton load all versions again.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..records.configs import CONFIG_FILE, served_versions, serving_only, warmup_files
from ..records.manifest import OWN_CONFIG_FOLDER, Manifest, read_versions
from ..records.options import Layout


def served_with(current: Manifest, versions: Sequence[Manifest]) -> list[Manifest]:
    """Returns the versions that are loaded while this one is current, the oldest first."""

    def can_share(manifest: Manifest) -> bool:
        if (
            manifest.settings.layout == Layout.ENSEMBLE or manifest.serves_alone
        ):  # An ensemble's config names its parts.
            return False
        # Only a glue without parts warms up: the parts may not have loaded by then.
        could_fail_to_warm_up = len(manifest.models) > 1 and len(current.models) == 1
        return manifest.interface.accepted_rows == current.interface.accepted_rows and not could_fail_to_warm_up

    older = [manifest for manifest in versions if manifest.version < current.version and can_share(manifest)]
    return [*older, current] if can_share(current) else [current]


def describe_versions(entry: Path) -> Iterator[str]:
    served = served_versions(entry)
    for manifest in read_versions(entry):
        if manifest in served[-1:]:
            state = "current"
        elif manifest in served:
            state = "served to requests that name it"
        else:
            state = "on standby"
        yield f"{manifest.name}, version {manifest.version} ({manifest.settings.layout}): {state}"


def keep_own_configs(entry: Path) -> None:
    """Stores the config in use, with any edits, as that of the current version and of those that have none."""
    current = served_versions(entry)[-1:]
    for manifest in read_versions(entry):
        if manifest in current or not _own_folder(entry, manifest).exists():
            _copy_config(entry, _own_folder(entry, manifest))


def switch(entry: Path, served: Sequence[Manifest]) -> None:
    """Serves these versions, with the config of the last. Call `keep_own_configs` first, or edits are lost."""
    own = _own_folder(entry, served[-1])
    _copy_warmup(own, entry)
    _replace_config(entry, (own / CONFIG_FILE).read_bytes(), served)
    for file in set(entry.glob("warmup/input-*")) - {entry / "warmup" / name for name in warmup_files(entry)}:
        file.unlink()


def serve_only(entry: Path, served: Sequence[Manifest]) -> None:
    """Changes nothing but the `version_policy`, so that the versions that stay are not loaded again."""
    _replace_config(entry, (entry / CONFIG_FILE).read_bytes(), served)


def prepare_for_watching(repository: Path, name: str) -> None:
    """Keeps a server that polls from loading anything of an entry before it is told to."""
    entry = repository / name
    # Triton reads the config and the versions' folders at different moments, so the config must never say "the latest".
    serve_only(entry, served_versions(entry))
    for folder in (folder for manifest in read_versions(entry) for folder in manifest.python_folders):
        # Triton's Python would write bytecode here, and Triton would take that for a change. A file is in its way.
        cache = repository / folder / "__pycache__"
        if cache.is_dir():
            shutil.rmtree(cache)
        if not cache.exists():
            cache.touch()


def add_version(entry: Path, staged: Path, manifest: Manifest) -> None:
    """Moves a version from the entry's folder `staged` into `entry`."""
    _copy_config(staged, _own_folder(staged, manifest))
    (staged / str(manifest.version)).rename(entry / str(manifest.version))


def remove_version(repository: Path, manifest: Manifest) -> None:
    """Deletes a version that is not served, with its parts."""
    folder = repository / manifest.folder
    for part in manifest.models[1:]:
        # Half a part would keep Triton from starting, so it leaves the repository's root in one step.
        with contextlib.suppress(FileNotFoundError):
            (repository / part).rename(folder / part)
    shutil.rmtree(folder)


@contextlib.contextmanager
def view_of(versions: Sequence[tuple[Path, Manifest]]) -> Iterator[Path]:
    """Yields a repository of links to these versions, each in its own repository, with the config of the last."""
    repository, current = versions[-1]
    source = repository / current.name
    if current not in served_versions(source)[-1:] and _own_folder(source, current).exists():
        source = _own_folder(source, current)
    with tempfile.TemporaryDirectory(prefix="aitune-view-") as name:
        view = Path(name)
        _copy_config(source, view / current.name)
        serve_only(view / current.name, [manifest for _, manifest in versions])
        for root, manifest in versions:
            for path in (str(manifest.folder), *manifest.models[1:]):
                (view / path).symlink_to((root / path).absolute())
        yield view


def _own_folder(entry: Path, manifest: Manifest) -> Path:
    return entry / str(manifest.version) / OWN_CONFIG_FOLDER


def _copy_config(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    _copy_warmup(source, target)
    _write_if_changed(target / CONFIG_FILE, (source / CONFIG_FILE).read_bytes())


def _copy_warmup(source: Path, target: Path) -> None:
    for name in warmup_files(source):
        (target / "warmup" / name).parent.mkdir(parents=True, exist_ok=True)
        _write_if_changed(target / "warmup" / name, (source / "warmup" / name).read_bytes())


def _replace_config(entry: Path, config: bytes, served: Sequence[Manifest]) -> None:
    """Writes by a rename from the repository's root, whose files Triton ignores, as it may read at any moment."""
    config = serving_only(config, (manifest.version for manifest in served))
    if config != (entry / CONFIG_FILE).read_bytes():
        new = entry.with_name(f".{entry.name}.{CONFIG_FILE}")
        new.write_bytes(config)
        new.replace(entry / CONFIG_FILE)


def _write_if_changed(file: Path, content: bytes) -> None:
    """Leaves the file's time alone otherwise, as that is how Triton tells a change."""
    if not file.exists() or file.read_bytes() != content:
        file.write_bytes(content)
