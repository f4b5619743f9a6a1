"""Requests with PyTorch's answers, and their file. It holds no pickles, so reading it runs no code."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..runtime.specs import SEED as SEED
from ..runtime.values.storage import stored_as, stored_names
from ..runtime.values.wire import Array, Arrays
from ..runtime.values.wire import size_in_bytes as size_in_bytes


@dataclass(frozen=True)
class EntryCall:
    """A request to the entry model, with PyTorch's answer."""

    request: Arrays
    answer: Arrays
    origin: str
    must_answer: bool = field(default=True, metadata=stored_as("promised"))
    """It must be answered. Other calls go beyond the samples, and may be refused."""
    typical: bool = False
    """It is a sample, or a sample with another number of rows."""
    is_beyond: bool = False
    """It is larger or smaller than any sample. A graph should take it, but a declared ensemble need not."""

    @property
    def is_sample(self) -> bool:
        return self.origin.startswith("sample")


def write_calls(path: Path, calls: Sequence[EntryCall]) -> None:
    members: Arrays = {}

    def store(array: Array) -> dict[str, object]:
        key = str(len(members))
        if array.dtype != object:
            members[key] = array
            return {"key": key}
        members[key] = np.frombuffer(b"".join(array.flat), np.uint8)
        return {"key": key, "shape": array.shape, "lengths": [len(row) for row in array.flat]}

    index = [
        {stored: getattr(call, name) for name, stored in stored_names(EntryCall).items()}
        | {side: {name: store(array) for name, array in vars(call)[side].items()} for side in ("request", "answer")}
        for call in calls
    ]
    np.savez_compressed(path, index=np.frombuffer(json.dumps(index).encode(), np.uint8), **members)  # type: ignore[arg-type]


def read_calls(path: Path) -> list[EntryCall]:
    with np.load(path) as members:

        def load(key: str, shape: Sequence[int] = (), lengths: Sequence[int] | None = None) -> Array:
            array: Array = members[key]
            if lengths is None:
                return array
            rows = np.split(array, np.cumsum(lengths, dtype=int))[:-1]
            return np.array([row.tobytes() for row in rows], dtype=object).reshape(shape)

        index = json.loads(members["index"].tobytes())
        for call in index:
            for side in ("request", "answer"):
                call[side] = {name: load(**stored) for name, stored in call[side].items()}
        names = stored_names(EntryCall).items()
        return [EntryCall(**{name: call[stored] for name, stored in names if stored in call}) for call in index]


def raw_bytes(array: Array) -> bytes:
    """Returns a tensor's content as Triton takes it; each string has its length before it."""
    if array.dtype != object:
        return array.tobytes()
    return b"".join(len(row).to_bytes(4, "little") + row for row in array.flat)
