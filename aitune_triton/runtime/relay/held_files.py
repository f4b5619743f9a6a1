"""Holds on to the files that a model was loaded from, so that a rebuild cannot change a running version.

The worker runs in a private folder. The weights are read only while it loads, and are too large to copy for nothing:
they are held open, and copied out only if they are gone from the repository when a new worker needs them.
"""

import os
import shutil
import tempfile
from pathlib import Path

from ..specs import WEIGHTS_FOLDER

_WEIGHTS = (WEIGHTS_FOLDER, "hub")
_NOT_FOR_THE_WORKER = "aitune-*"


class HeldFiles:
    """A private view of a model's version folder."""

    def __init__(self, original: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="aitune-model-")).resolve()
        self._original = original
        self._weights: dict[Path, int] = {}
        ignored = {path.name for path in original.glob(_NOT_FOR_THE_WORKER)}
        for path in original.iterdir():
            if path.name in _WEIGHTS:
                (self.folder / path.name).symlink_to(path)
                files = [file for file in path.rglob("*") if file.is_file()]
                self._weights |= {file.relative_to(original): os.open(file, os.O_RDONLY) for file in files}
            elif path.is_dir():  # A hard link would change the file's time, which Triton's polling takes for an edit.
                shutil.copytree(path, self.folder / path.name, copy_function=shutil.copyfile)
            elif path.name not in ignored:
                shutil.copyfile(path, self.folder / path.name)

    def rescue_replaced_weights(self) -> bool:
        """Copies the weights into the private folder, if the repository has others by now. Returns whether it has."""
        if all(_is_same_file(self._original / name, descriptor) for name, descriptor in self._weights.items()):
            return False
        for link in (self.folder / name for name in _WEIGHTS):
            link.unlink(missing_ok=True)
        for name, descriptor in self._weights.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(f"/proc/self/fd/{descriptor}", self.folder / name)
        self._close_weights()
        return True

    def release(self) -> None:
        self._close_weights()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _close_weights(self) -> None:
        while self._weights:
            os.close(self._weights.popitem()[1])


def _is_same_file(path: Path, descriptor: int) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor))
