"""Chooses the versions of an entry that Triton serves.

Triton has one config for all versions of a model. So each version keeps its own in `configs/`, and switching puts
that in place, with a `version_policy` that names it. Older glues are served beside it under that config; the rest
wait on disk.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..records.configs import CONFIG_FILE, served_versions, serving_only, warmup_files
from ..records.manifest import Manifest, read_versions
from ..records.options import Layout


def served_with(current: Manifest, versions: Sequence[Manifest]) -> list[Manifest]:
    """Returns the versions that are loaded while this one is current, the oldest first."""

    def can_share(manifest: Manifest) -> bool:
        # An ensemble's config names its own parts.
        is_glue = manifest.settings.layout == Layout.GLUE and not manifest.serves_alone
        return is_glue and manifest.interface.accepted_rows == current.interface.accepted_rows

    older = [manifest for manifest in versions if manifest.version < current.version and can_share(manifest)]
    return [*older, current] if can_share(current) else [current]


def switch(entry: Path, served: Sequence[Manifest]) -> None:
    """Serves these versions, with the config of the last. Call `keep_own_configs` first, or edits are lost."""
    config = _own_config(entry, served[-1]).read_bytes()
    replace_config(entry, serving_only(config, (manifest.version for manifest in served)))


def keep_own_configs(entry: Path) -> None:
    """Stores the config in use, with any edits, as that of the current version and of those that have none."""
    config, current = (entry / CONFIG_FILE).read_bytes(), served_versions(entry)[-1:]
    for manifest in read_versions(entry):
        if manifest in current or not _own_config(entry, manifest).exists():
            _own_config(entry, manifest).parent.mkdir(exist_ok=True)
            _own_config(entry, manifest).write_bytes(config)


def serve_only(entry: Path, versions: Sequence[Manifest]) -> None:
    replace_config(entry, serving_only((entry / CONFIG_FILE).read_bytes(), (each.version for each in versions)))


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


def replace_config(entry: Path, config: bytes) -> None:
    """Writes by a rename, as a server may read the file at any moment."""
    if config != (entry / CONFIG_FILE).read_bytes():
        new = entry / f"{CONFIG_FILE}.new"
        new.write_bytes(config)
        new.replace(entry / CONFIG_FILE)


def add_version(entry: Path, staged: Path, manifest: Manifest) -> None:
    """Moves a version from the entry's folder `staged` into `entry`, with its config and its warm-up."""
    if (staged / "warmup").is_dir():
        shutil.copytree(staged / "warmup", entry / "warmup", dirs_exist_ok=True)
    shutil.copyfile(staged / CONFIG_FILE, _own_config(entry, manifest))
    (staged / str(manifest.version)).rename(entry / str(manifest.version))


def remove_version(repository: Path, manifest: Manifest) -> None:
    """Deletes a version that is not served, with its parts."""
    entry, folder = repository / manifest.name, repository / manifest.folder
    for part in manifest.models[1:]:
        # Half a part would keep Triton from starting, so it leaves the repository's root in one step.
        with contextlib.suppress(FileNotFoundError):
            (repository / part).rename(folder / part)
    shutil.rmtree(folder)
    _own_config(entry, manifest).unlink(missing_ok=True)
    remove_unused_warmup(entry)


def remove_unused_warmup(entry: Path) -> None:
    configs = [entry / CONFIG_FILE, *entry.glob("configs/*.pbtxt")]
    used = {name for config in configs for name in warmup_files(entry, str(config.relative_to(entry)))}
    for file in entry.glob("warmup/input-*"):
        if file.name not in used:
            file.unlink()


@contextlib.contextmanager
def view_of(versions: Sequence[tuple[Path, Manifest]]) -> Iterator[Path]:
    """Yields a repository of links to these versions, each in its own repository, with the config of the last."""
    repository, current = versions[-1]
    source = repository / current.name
    config = _own_config(source, current)
    if current in served_versions(source)[-1:] or not config.exists():
        config = source / CONFIG_FILE
    with tempfile.TemporaryDirectory(prefix="aitune-view-") as name:
        view = Path(name)
        (entry := view / current.name).mkdir()
        (entry / CONFIG_FILE).write_bytes(serving_only(config.read_bytes(), (each.version for _, each in versions)))
        if (source / "warmup").is_dir():
            shutil.copytree(source / "warmup", entry / "warmup")
        for root, manifest in versions:
            for path in (str(manifest.folder), *manifest.models[1:]):
                (view / path).symlink_to((root / path).absolute())
        yield view


def _own_config(entry: Path, manifest: Manifest) -> Path:
    return entry / "configs" / f"version-{manifest.version}.pbtxt"
