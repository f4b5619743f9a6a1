"""Builds beside the repository, and moves the result in only when it is proven."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import BadInputError
from ..results.manifest import Manifest, read_manifest


def require_writable(folder: Path, option: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=existing):
            pass
    except OSError as error:
        raise BadInputError(
            f"Cannot write to {folder} ({error.strerror}: {existing}). Choose another {option}."
        ) from None


def require_free(out: Path, name: str, models: Iterable[str]) -> tuple[str, ...]:
    """Returns the models of the build that this one replaces."""
    previous = read_manifest(out / name)
    ours = previous.models if previous and previous.name == name else ()
    for model in models:
        if os.path.lexists(out / model) and model not in ours:
            raise BadInputError(
                f"{out / model} exists, and is not part of a build of {name!r}. Move it, or choose another --name."
            )
    return tuple(model for model in ours if model == name or (model.startswith(f"{name}__") and "/" not in model))


@contextlib.contextmanager
def staging(out: Path) -> Iterator[Path]:
    """An empty folder: outside the repository, where Triton would load it, but where a rename can reach it."""
    with contextlib.suppress(OSError):
        out.parent.mkdir(parents=True, exist_ok=True)
    beside = os.access(out.parent, os.W_OK) and not out.is_mount()
    with tempfile.TemporaryDirectory(prefix=".aitune-", dir=out.parent if beside else None) as folder:
        (Path(folder) / "new").mkdir()
        yield Path(folder) / "new"


def publish(staged: Path, out: Path, manifest: Manifest) -> None:
    out.mkdir(parents=True, exist_ok=True)
    retired = staged.parent / "old"
    retired.mkdir()
    with _locked(out):
        old = [model for model in require_free(out, manifest.name, manifest.models) if (out / model).exists()]
        # The entry leaves first and arrives last, so it is never there without its own parts.
        moves = [(out / model, retired / model) for model in old]
        moves += [(staged / model, out / model) for model in reversed(manifest.models)]
        with contextlib.ExitStack() as undo:
            for source, target in moves:
                undo.callback(_move_back, source, target)
                shutil.move(source, target)
            undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if source.exists():
        shutil.rmtree(target, ignore_errors=True)
    else:
        shutil.move(target, source)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
