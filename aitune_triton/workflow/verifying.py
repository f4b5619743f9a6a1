"""The jobs on a finished repository: serve it, and verify it."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from ..comparison import Judge
from ..errors import BadInputError, CheckFailedError, user_code
from ..results.manifest import CALLS_FILE, VERSION_FOLDER, Manifest, read_manifests
from ..results.report import Validation
from ..stored_calls import read_calls
from ..validate.answers import check_answers
from ..validate.compatibility import changed_files, require_matching_plans
from ..validate.server import Ports, running_server, serve_in_foreground

_MOST_SHOWN = 5


def serve(repository: Path, tritonserver: Path | None, host: str, ports: Ports) -> None:
    if not any(path.is_dir() for path in repository.iterdir()) or (repository / "config.pbtxt").exists():
        raise BadInputError(f"{repository} is not a model repository. Give the folder that holds the models' folders.")
    for manifest in read_manifests(repository):
        require_matching_plans(manifest, tritonserver)
    serve_in_foreground(repository, tritonserver, host, ports)


def verify(repository: Path, url: str | None, tritonserver: Path | None) -> Iterator[tuple[str, Validation, list[str]]]:
    """For each entry model: its name, its check, and the configs that were edited."""
    manifests = read_manifests(repository)
    if not manifests:
        raise BadInputError(f"{repository} holds no model that aitune-triton built. Give the --out folder of a build.")
    changes = {manifest.name: list(changed_files(repository, manifest)) for manifest in manifests}
    # Tuning a config by hand is fair, and the answers show whether it did harm.
    if damage := [line for lines in changes.values() for line in lines if "/config.pbtxt has" not in line]:
        raise CheckFailedError("\n  ".join(["The repository is not as it was built:", *damage[:_MOST_SHOWN]]))
    with contextlib.ExitStack() as stack:
        if url is None:
            for manifest in manifests:
                require_matching_plans(manifest, tritonserver)
            url = stack.enter_context(running_server(repository, tritonserver)).url
        for manifest in manifests:
            calls = read_calls(repository / manifest.name / VERSION_FOLDER / CALLS_FILE)
            validation = check_answers(url, manifest, calls, _judge(repository, manifest))
            require_right(validation)
            yield manifest.name, validation, changes[manifest.name]


def require_right(validation: Validation) -> None:
    if failures := validation.failures:
        raise CheckFailedError(
            "\n  ".join([f"{len(failures)} served answers are not PyTorch's:", *failures[:_MOST_SHOWN]])
        )


def _judge(repository: Path, manifest: Manifest) -> Judge:
    if manifest.accept_file is None:
        return Judge(manifest.interface, manifest.tolerance)
    from ..runtime.bundle import import_bundled_source

    path = repository / manifest.accept_file
    sys.dont_write_bytecode = True
    with user_code(f"while {path.name} was imported"):
        return Judge(manifest.interface, manifest.tolerance, import_bundled_source(path.parents[1], path.name).accept)
