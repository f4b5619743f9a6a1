"""Replaces the copies of the runtime in `model_repository/` by links to its source. `make example` runs this.

The checkout then holds that code once, and the example still serves after a clone. `cp -rL` makes it stand alone.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from aitune_triton.host.files import PACKAGE_FOLDER
from aitune_triton.records.manifest import MANIFEST_FILE, read_manifests
from aitune_triton.runtime.values.storage import write_json


def link_runtime(repository: Path) -> None:
    """Links each Python model to the package's source, and drops the checksums of the copies."""
    for manifest in read_manifests(repository):
        copies = [Path(folder, PACKAGE_FOLDER.name) for folder in manifest.python_folders]
        for copy in copies:
            _replace_by_links(repository / copy)
        checksums = {
            name: digest
            for name, digest in manifest.checksums.items()
            if not any(Path(name).is_relative_to(copy) for copy in copies)
        }
        write_json(repository / manifest.folder / MANIFEST_FILE, replace(manifest, checksums=checksums))


def _replace_by_links(copy: Path) -> None:
    names = [path.name for path in copy.iterdir()]
    shutil.rmtree(copy)
    copy.mkdir()
    for name in names:
        (copy / name).symlink_to(os.path.relpath(PACKAGE_FOLDER / name, copy))


if __name__ == "__main__":
    link_runtime(PACKAGE_FOLDER.parent / "model_repository")
