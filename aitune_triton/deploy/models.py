"""Copies what serving needs of a repository, which leaves out the user's samples but for those that loading runs."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..records.configs import warmup_files
from ..records.example_request import EXAMPLE_FILE
from ..records.manifest import (
    CALLS_FILE,
    COPY_SIGN,
    HELD_OUT_FILE,
    OWN_CONFIG_FOLDER,
    REPORT_FILE,
    Manifest,
    read_versions,
)
from ..records.stored_calls import raw_bytes, read_calls
from ..runtime.worker.usual_state import FIRST_CALL_FILE

_NOT_FOR_SERVING = (CALLS_FILE, HELD_OUT_FILE, EXAMPLE_FILE, REPORT_FILE, OWN_CONFIG_FOLDER)


def unneeded_paths(repository: Path, served: Sequence[Manifest]) -> set[Path]:
    """Returns what the image does without: other models and versions, and all that is stored to check the answers."""
    models = {model for manifest in served for model in manifest.models}
    paths = {path for path in repository.iterdir() if path.name not in models}
    for manifest in served:
        paths |= {repository / manifest.folder / name for name in _NOT_FOR_SERVING}
    for entry in {repository / manifest.name for manifest in served}:
        paths |= {repository / manifest.folder for manifest in read_versions(entry) if manifest not in served}
    return paths


def copy_models(repository: Path, unneeded: set[Path], target: Path) -> None:
    """Replaces `target` by a copy of the repository, less the unneeded paths."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in unneeded]

    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        for model in set(repository.iterdir()) - unneeded:
            shutil.copytree(model, new / model.name, ignore=ignored)
        (new / COPY_SIGN).touch()
        if target.exists():
            target.rename(Path(scratch, "old"))
        new.rename(target)


def shipped_samples(repository: Path, served: Sequence[Manifest]) -> Iterator[str]:
    """Says which of the user's data the models need while they load."""
    for manifest in served:
        calls = read_calls(repository / manifest.folder / CALLS_FILE)
        for folder in manifest.python_folders:
            if (repository / folder / FIRST_CALL_FILE).exists():
                yield f"{folder}/{FIRST_CALL_FILE} holds {calls[0].origin}"
        is_current = not any(other.name == manifest.name and other.version > manifest.version for other in served)
        for model in manifest.models if is_current else manifest.models[1:]:
            contents = {
                (repository / model / "warmup" / name).read_bytes() for name in warmup_files(repository / model)
            }
            if not contents:
                continue
            origins = (call.origin for call in calls if contents == set(map(raw_bytes, call.request.values())))
            what = next(origins, "the smallest input that the build gave this model, which is made from a sample")
            yield f"{model}/warmup holds {what}"
