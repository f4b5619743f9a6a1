"""Pins the distributions that a repository's Python models really import."""

import json
import pickle
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import MissingError
from ..host.libraries import distributions_of
from ..records.manifest import CALLS_FILE, Manifest
from ..records.stored_calls import read_calls

# For a model without workers: the Python backend in NVIDIA's images is built for NumPy 1.x.
_NUMPY = "1.26.4"
_TRIED_SAMPLES = 4


def pinned_requirements(repository: Path, manifests: Sequence[Manifest]) -> dict[str, str]:
    """At the versions of the build; of the last one, where versions of the model differ."""
    pins = {}
    for manifest in manifests:
        for name, version in distributions_of(_imported_packages(repository, manifest)).items():
            pins[name] = manifest.libraries.get(name, version).partition("+")[0]
    pins.pop("aitune-triton", None)  # The model carries its own copy of what it needs.
    if not all(manifest.has_workers for manifest in manifests):
        pins["numpy"] = _NUMPY
    return dict(sorted(pins.items(), key=lambda pin: pin[0].lower()))


def _imported_packages(repository: Path, manifest: Manifest) -> list[str]:
    requests = [call.request for call in read_calls(repository / manifest.folder / CALLS_FILE) if call.is_sample]
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-B", "-m", "aitune_triton.runtime.list_imports"],
        cwd=repository / manifest.python_folders[0],
        input=pickle.dumps(requests[:_TRIED_SAMPLES]),
        capture_output=True,
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MissingError(f"{manifest.name} does not run here ({last_words}). Run `package` where it was built.")
    packages: list[str] = json.loads(done.stdout)
    return packages
