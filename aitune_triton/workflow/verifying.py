"""Verifies a finished repository."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from ..checks.comparison import Judge
from ..checks.evaluation import Evaluation
from ..emit.switching import view_of
from ..errors import BadInputError, user_code
from ..records.configs import served_manifests
from ..records.manifest import CALLS_FILE, COPY_SIGN, HELD_OUT_FILE, Manifest, read_stored, read_versions
from ..records.report import Validation
from ..records.stored_calls import SEED, EntryCall, read_calls
from ..runtime.specs import SERVING_FILE, Serving
from ..server.entry import Entry
from ..server.lifetime import Server, running_server
from ..validate.accuracy import with_accuracy
from ..validate.answers import check_answers, require_right
from ..validate.integrity import edited_configs, require_unchanged
from ..validate.requests_file import read_requests

logger = logging.getLogger(__name__)


def verify(
    repository: Path,
    url: str | None,
    tritonserver: Path | None,
    name: str | None,
    version: int | None,
    requests: Path | None,
) -> Iterator[tuple[Manifest, Validation]]:
    """Checks one version, or else all that are served. With `requests`, those are sent instead of the stored ones."""
    if version:
        manifests = [version_numbered(repository, choose_entry(repository, name).name, version)]
    else:
        manifests = [choose_entry(repository, name)] if requests else entries_named(repository, name)
    is_on_standby = manifests[0] not in built_entries(repository)
    if is_on_standby and url:
        raise BadInputError(f"Version {version} is on standby, so no server has it. Leave out --url.")
    require_unchanged(repository, manifests)
    for config in edited_configs(repository, manifests):
        logger.warning("Warning: %s has been edited since the build.", config)
    own_calls = _answered_by_pytorch(repository, manifests[0], requests) if requests else None
    with contextlib.ExitStack() as stack:
        served = stack.enter_context(view_of([(repository, manifests[0])])) if is_on_standby else repository
        server = Server(url, url) if url else stack.enter_context(running_server(served, tritonserver))
        for manifest in manifests:
            calls = own_calls or read_calls(repository / manifest.folder / CALLS_FILE)
            validation = check_answers(server.entry(manifest), calls, stored_judge(repository, manifest))
            if manifest.is_gated and not own_calls:
                validation = _with_stored_gate(validation, server.entry(manifest), repository, manifest)
            require_right(validation)
            yield manifest, validation


def _answered_by_pytorch(repository: Path, manifest: Manifest, file: Path) -> list[EntryCall]:
    """Answers a file's requests with the repository's own model and code, and no graph in them."""
    requests, folder = read_requests(file, manifest.interface), repository / manifest.python_folders[0]
    from ..runtime.graphs.gpu_settings import working_on
    from ..runtime.worker.bundle import load_pipeline

    sys.dont_write_bytecode = True
    serving, calls = read_stored(folder / SERVING_FILE, Serving), []
    with user_code("while the model was loaded"):
        pipeline = load_pipeline(folder, serving)
    for number, request in enumerate(requests, 1):
        with user_code(f"on request {number} of {file.name}, in PyTorch"), working_on(serving.device):
            answer = pipeline.answer(request, manifest.interface, SEED)
        calls.append(EntryCall(request, answer, f"request {number}", must_answer=False))
    return calls


def entries_named(repository: Path, name: str | None) -> list[Manifest]:
    """Returns the served versions of one entry; without a name, of every entry."""
    chosen = name and choose_entry(repository, name).name
    return [manifest for manifest in built_entries(repository) if chosen in (None, manifest.name)]


def built_entries(repository: Path) -> list[Manifest]:
    """Returns the served versions of every entry, each with the samples that its build stored."""
    if (repository / COPY_SIGN).exists() and not any(repository.glob(f"*/*/{CALLS_FILE}")):
        raise BadInputError(
            f"{repository} is the copy that `package` made, which holds no samples. Give the repository that was "
            "built, with --url to reach a server that runs the copy."
        )
    if not (manifests := served_manifests(repository)):
        raise BadInputError(f"{repository} holds no model that aitune-triton built. Give the --out folder of a build.")
    return manifests


def choose_entry(repository: Path, name: str | None, or_only: bool = False) -> Manifest:
    """Returns its current version. With `or_only`, a repository's only entry will do under any name."""
    newest = {manifest.name: manifest for manifest in built_entries(repository)}
    if name in newest or (len(newest) == 1 and (name is None or or_only)):
        return newest.get(name or "") or next(iter(newest.values()))
    raise BadInputError(f"{repository} holds {', '.join(newest)}. Give one of them as --name.")


def version_numbered(repository: Path, name: str, version: int) -> Manifest:
    versions = {manifest.version: manifest for manifest in read_versions(repository / name)}
    if version not in versions:
        raise BadInputError(f"{name} has no version {version}. It has: {', '.join(map(str, versions))}.")
    return versions[version]


def stored_judge(repository: Path, manifest: Manifest) -> Judge:
    accept = _imported(repository, manifest.accept_file).accept if manifest.accept_file else None
    return Judge(manifest.interface, None if manifest.is_gated else manifest.tolerance, accept)


def _with_stored_gate(validation: Validation, entry: Entry, repository: Path, manifest: Manifest) -> Validation:
    if manifest.gate_file is None:
        logger.warning("Warning: accuracy_gate is not checked again, as the repository does not hold it.")
        return validation
    gate = _imported(repository, manifest.gate_file).accuracy_gate
    calls = read_calls(repository / manifest.folder / HELD_OUT_FILE)
    return with_accuracy(validation, entry, Evaluation(gate, calls, manifest.interface))


def _imported(repository: Path, file: str) -> ModuleType:
    from ..runtime.worker.bundle import import_bundled_source

    sys.dont_write_bytecode = True
    model, version, _, source_file = file.split("/", 3)
    with user_code(f"while {source_file} was imported"):
        return import_bundled_source(repository / model / version, source_file)
