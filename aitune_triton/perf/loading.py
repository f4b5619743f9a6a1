"""Loads and unloads entries on a server that is already running."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tritonclient.utils import InferenceServerException

from ..errors import CheckFailedError
from ..server.entry import Entry

EXPLICIT_LOADING = "--model-control-mode=explicit"
"""The flag that such a server needs."""


@contextlib.contextmanager
def loading(entry: Entry, is_ensemble: bool = False) -> Iterator[None]:
    """Loads an entry with its parts. It stays loaded, unless that or the block fails."""
    try:
        with entry.connect() as client, ThreadPoolExecutor() as pool:
            list(pool.map(client.load_model, entry.models[:1] if is_ensemble else entry.models))
        yield
    except (InferenceServerException, CheckFailedError) as error:
        unload(entry)
        raise CheckFailedError(f"Triton did not serve it: {error}") from None


def unload(entry: Entry) -> None:
    with entry.connect() as client:
        for model in entry.models:
            with contextlib.suppress(InferenceServerException):
                client.unload_model(model)
