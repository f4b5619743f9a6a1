"""The folder that a build works in: outside the repository, where Triton would load it, yet in reach of a rename."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import BadInputError
from ..host.files import STAGING_PREFIX

_SIGN = "staging folder of aitune-triton"


def require_writable(folder: Path, option: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=existing):
            pass
    except OSError as error:
        raise BadInputError(
            f"Cannot write to {folder} ({error.strerror}: {existing}). Choose another {option}."
        ) from None


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Holds a lock on a folder. The kernel lifts the lock when its holder dies."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staging_beside(out: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        out.parent.mkdir(parents=True, exist_ok=True)
    with staging_in(out.parent if os.access(out.parent, os.W_OK) and not out.is_mount() else None) as folder:
        yield folder


@contextlib.contextmanager
def staging_in(parent: Path | None) -> Iterator[Path]:
    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent) as name, locked(Path(name)):
        (Path(name) / _SIGN).touch()
        yield Path(name)


def remove_abandoned(parent: Path) -> None:
    """Removes what builds left behind when they were killed."""
    for sign in parent.glob(f"{STAGING_PREFIX}*/{_SIGN}"):
        with contextlib.suppress(OSError), locked(sign.parent, wait=False):
            shutil.rmtree(sign.parent)
