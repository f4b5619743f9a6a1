"""Refuses a model whose answer depends on earlier calls, and notices one that draws random numbers."""

import pickle
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...checks.comparison import Compare
from ...errors import BadInputError
from ...records.stored_calls import SEED
from ...runtime.graphs.stand_in import ForwardStandIn
from ...runtime.pipeline import seed_everything
from ...runtime.state.snapshot import Snapshot
from ...runtime.values.discovery import FoundModule, walk
from ...runtime.values.wire import Arrays
from ..observing import observe

SeededAnswer = Callable[[Arrays, int], Arrays]
_MAX_REPEATS, _REPEAT_SECONDS = 200, 2


def random_state() -> bytes:
    generators = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    return pickle.dumps((random.getstate(), np.random.get_state(), [state.numpy() for state in generators]))


def depends_on_seed(answer: SeededAnswer, requests: Sequence[Arrays], compare: Compare) -> bool:
    """Tells whether another seed gives another answer. Some models draw numbers and then ignore them."""
    seed_everything(SEED)
    untouched = random_state()
    for request in requests[:4]:
        first = answer(request, SEED)
        if random_state() != untouched and any(compare(first, answer(request, SEED + n)).problem for n in (1, 2, 3)):
            return True
    return False


class _OutputWatcher(ForwardStandIn):
    """An answer such as a label can hide a drift in the module behind it."""

    def __init__(self, found: FoundModule, outputs: Arrays) -> None:
        super().__init__(found.module)
        self._path = found.path
        self._outputs = outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.original(*args, **kwargs)
        tensors = [item for _, item in walk({"": result}) if isinstance(item, torch.Tensor) and not item.is_nested]
        if tensors:
            self._outputs.setdefault(f"result of {self._path}", tensors[0].float().numpy(force=True).copy())
        return result


def require_stateless(
    found: Mapping[str, FoundModule],
    answer: SeededAnswer,
    requests: Sequence[Arrays],
    other_flags: Sequence[Arrays],
    fresh: Snapshot,
    changes: Sequence[str],
    compare: Compare,
) -> None:
    """Refuses a model that answers a request otherwise after other requests than when it is newly loaded.

    `fresh` is the state before the first call, which the model is left in. The samples made `changes` to it.
    """
    owners = {_owner_of(change, list(found)) for change in changes}
    inner: Arrays = {}

    def watched(request: Arrays) -> Arrays:
        inner.clear()
        watchers = [_OutputWatcher(found[path], inner) for path in owners if path is not None]
        try:
            return observe(watchers, lambda: answer(request, SEED)) | inner
        except BadInputError:
            if any(request is sample for sample in requests):
                raise
            return {}  # A made-up request may fail, as long as it always does.

    # With one sample, only other values can show that the first call is remembered.
    halved = {
        name: array / 2 if array.ndim and array.dtype.kind == "f" else array for name, array in requests[0].items()
    }
    firsts = []
    for request in [*requests[:3], *([halved] if changes else []), *other_flags]:
        fresh.restore()
        firsts.append((request, watched(request)))
    deadline = time.monotonic() + _REPEAT_SECONDS
    for _ in range(_MAX_REPEATS if changes or fresh.changes() else 1):
        for request, first in firsts:
            if compare(first, watched(request)).problem:
                raise BadInputError(_describe_dependence(changes or list(fresh.changes()), list(found)))
        if time.monotonic() > deadline:
            break
    fresh.restore()


def _owner_of(change: str, paths: Sequence[str]) -> str | None:
    owners = [path for path in paths if change.startswith(f"{path}.") or (not path and ":" not in change)]
    return max(owners, key=len, default=None)


def _describe_dependence(changes: Sequence[str], paths: Sequence[str]) -> str:
    culprits = [
        f"module {owner!r} changes {change!r}" if (owner := _owner_of(change, paths)) else f"it changes {change!r}"
        for change in changes[:5]
    ]
    cause = "; ".join(culprits) or "it may read a clock, a file, or a random generator of its own"
    return (
        f"The model's answer depends on earlier calls: {cause}. Each request is answered by a newly loaded model. "
        "If the model is meant to remember, define start_sequence(model), and give each sample as a list of calls. "
        "Otherwise reset that state at the start of each call."
    )
