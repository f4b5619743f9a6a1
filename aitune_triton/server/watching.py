"""Lets other commands find a `serve --watch`, and wait until it has loaded what they changed."""

import contextlib
import fcntl
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from ..errors import BadInputError, CheckFailedError
from ..records.manifest import WATCHER_FILE
from .upkeep.processes import python_models

_POLL_SECONDS = 1
_MAX_LOAD_SECONDS = 900

# Polling, and not Triton's API for loading models: that would let any client send it code to run.
# With strict readiness, the server would not be ready while it loads a version that nobody uses yet.
WATCH_FLAGS = ("--model-control-mode=poll", f"--repository-poll-secs={_POLL_SECONDS}", "--strict-readiness=false")


@contextlib.contextmanager
def watching(repository: Path, url: str) -> Iterator[None]:
    """Says that the server at `url` watches the repository. The kernel lifts the lock if this process is killed."""
    if other := watcher_of(repository):
        raise BadInputError(f"The server at {other} already watches {repository}. Stop it, or leave out --watch.")
    with (repository / WATCHER_FILE).open("w") as note:
        print(url, file=note, flush=True)
        fcntl.flock(note, fcntl.LOCK_EX)
        try:
            yield
        finally:
            (repository / WATCHER_FILE).unlink(missing_ok=True)


def watcher_of(repository: Path) -> str | None:
    """Returns the gRPC address of the server that watches the repository, if one does."""
    with contextlib.suppress(FileNotFoundError), (repository / WATCHER_FILE).open() as note:
        try:
            fcntl.flock(note, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return note.read().strip()
    return None


def wait_until_loaded(url: str, wanted: Mapping[str, Collection[int]]) -> None:
    """Waits until each model has just these versions loaded. One that leaves has then answered all its requests."""
    start = time.monotonic()
    expected = {(name, str(version), "READY") for name, versions in wanted.items() for version in versions}
    with triton.InferenceServerClient(url) as client:
        while time.monotonic() < start + _MAX_LOAD_SECONDS:
            try:
                index = [model for model in client.get_model_repository_index().models if model.name in wanted]
            except InferenceServerException as error:
                raise CheckFailedError(f"The server at {url} does not answer: {error.message()}") from None
            present = {(model.name, model.version, model.state) for model in index if model.state != "UNAVAILABLE"}
            if present == expected:
                return
            # Until its next poll, the server still shows how an earlier attempt ended.
            if time.monotonic() > start + 3 * _POLL_SECONDS:
                for model in index:
                    is_wanted = (model.name, model.version, "READY") in expected
                    if is_wanted and model.state == "UNAVAILABLE" and model.reason != "unloaded":
                        raise CheckFailedError(f"The server could not load {model.name}: {model.reason}")
            time.sleep(0.1)
    raise CheckFailedError(f"The server at {url} has not loaded the change in {_MAX_LOAD_SECONDS} s. See its log.")


def wait_until_unused(version_folder: Path) -> None:
    """Waits until no Triton on this machine runs a Python model's version.

    A switch makes Triton load the older versions again. The copies that they replace finish their requests, and its
    index no longer lists those.
    """
    deadline = time.monotonic() + _MAX_LOAD_SECONDS
    while (version_folder / "model.py").resolve() in python_models():
        if time.monotonic() > deadline:
            raise CheckFailedError(f"A server still runs {version_folder}. Prune it again when that has ended.")
        time.sleep(0.1)
