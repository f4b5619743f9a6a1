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
from ...runtime.values.discovery import FoundModule, walk
from ...runtime.values.wire import Arrays
from ..observing import observe
from ..snapshot import Snapshot

SeededAnswer = Callable[[Arrays, int], Arrays]
_MOST_REPEATS, _REPEAT_SECONDS = 200, 2


def random_state() -> bytes:
    generators = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    return pickle.dumps((random.getstate(), np.random.get_state(), [state.numpy() for state in generators]))


def depends_on_seed(answer: SeededAnswer, requests: Sequence[Arrays], compare: Compare) -> bool:
    """Some models draw numbers and then ignore them, so it is the answers that count."""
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
    fresh: Snapshot,
    changes: Sequence[str],
    compare: Compare,
) -> None:
    """`fresh` is the state before the first call, which the model is left in. The samples made `changes` to it."""
    owners = {_owner_of(change, list(found)) for change in changes}
    inner: Arrays = {}

    def watched(request: Arrays) -> Arrays:
        inner.clear()
        watchers = [_OutputWatcher(found[path], inner) for path in owners if path is not None]
        return observe(watchers, lambda: answer(request, SEED)) | inner

    # With one sample, only other values can show that the first call is remembered.
    halved = {
        name: array / 2 if array.ndim and array.dtype.kind == "f" else array for name, array in requests[0].items()
    }
    firsts = []
    for request in [*requests[:3], halved] if changes else requests[:3]:
        fresh.restore()
        try:
            firsts.append((request, watched(request)))
        except BadInputError:
            if request is not halved:
                raise
    deadline = time.monotonic() + _REPEAT_SECONDS
    for _ in range(_MOST_REPEATS if changes else 1):
        for request, first in firsts:
            if compare(first, watched(request)).problem:
                raise BadInputError(_describe_dependence(changes or fresh.changes(), list(found)))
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
        f"The model's answer depends on earlier calls: {cause}. A repository answers each request on its own. "
        "Take the state as an input and return it as an output, or reset it at the start of each call."
    )
