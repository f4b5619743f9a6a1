"""Serves and verifies a finished repository."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from ..checks.comparison import Judge
from ..errors import BadInputError, user_code
from ..records.manifest import CALLS_FILE, Manifest, read_manifests
from ..records.report import Validation
from ..records.stored_calls import read_calls
from ..server.lifetime import Ports, Server, running_server, serve_in_foreground
from ..validate.answers import check_answers, require_right
from ..validate.integrity import require_unchanged


def serve(repository: Path, tritonserver: Path | None, host: str, ports: Ports) -> None:
    if not any(path.is_dir() for path in repository.iterdir()) or (repository / "config.pbtxt").exists():
        raise BadInputError(f"{repository} is not a model repository. Give the folder that holds the models' folders.")
    serve_in_foreground(repository, tritonserver, host, ports)


def verify(repository: Path, url: str | None, tritonserver: Path | None) -> Iterator[tuple[Manifest, Validation]]:
    manifests = built_entries(repository)
    require_unchanged(repository, manifests)
    with contextlib.ExitStack() as stack:
        server = Server(url, url) if url else stack.enter_context(running_server(repository, tritonserver))
        for manifest in manifests:
            calls = read_calls(repository / manifest.folder / CALLS_FILE)
            validation = check_answers(server.entry(manifest), calls, stored_judge(repository, manifest))
            require_right(validation)
            yield manifest, validation


def built_entries(repository: Path) -> list[Manifest]:
    if not (manifests := read_manifests(repository)):
        raise BadInputError(f"{repository} holds no model that aitune-triton built. Give the --out folder of a build.")
    return manifests


def choose_entry(repository: Path, name: str | None, or_only: bool = False) -> Manifest:
    """Its newest version. With `or_only`, a repository's only entry will do under any name."""
    newest = {manifest.name: manifest for manifest in built_entries(repository)}
    if name in newest or (len(newest) == 1 and (name is None or or_only)):
        return newest.get(name or "") or next(iter(newest.values()))
    raise BadInputError(f"{repository} holds {', '.join(newest)}. Give one of them as --name.")


def stored_judge(repository: Path, manifest: Manifest) -> Judge:
    if manifest.accept_file is None:
        return Judge(manifest.interface, manifest.tolerance)
    from ..runtime.serving.bundle import import_bundled_source

    path = repository / manifest.accept_file
    sys.dont_write_bytecode = True
    with user_code(f"while {path.name} was imported"):
        return Judge(manifest.interface, manifest.tolerance, import_bundled_source(path.parents[1], path.name).accept)
