"""Tells whether tensors are free of NaN and inf, without reading a cache again at each step.

That matters because runtimes differ in how NaN passes through max, relu or sort, and a lower precision can overflow.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .tensors import Tensors, as_numpy


class _Record(NamedTuple):
    """What is known of a tensor, for as long as it lives and its version stays."""

    reference: weakref.ref[torch.Tensor]
    version: int
    note: object


_records: dict[int, _Record] = {}
_SUMMED = (torch.float32, torch.float16, torch.bfloat16)


def note_as_finite(tensor: torch.Tensor, note: object = True) -> None:
    """Spares a tensor and its views further checks, until something writes to it."""
    if not (is_known(tensor) or tensor.is_inference()):  # The latter do not count their changes.
        key = id(tensor)
        _records[key] = _Record(weakref.ref(tensor, lambda _: _records.pop(key, None)), tensor._version, note)


def note_of(tensor: torch.Tensor) -> object | None:
    """Returns what was noted with a finite tensor, or None if it is unknown or has changed since."""
    record = _records.get(id(tensor))
    return record.note if record is not None and record.version == tensor._version else None


def names_not_finite(tensors: Tensors) -> list[str]:
    """Returns the names of those that hold NaN or inf. It waits for a GPU once, however many there are."""
    names: list[str] = []
    flags: Tensors = {}
    for name, tensor in tensors.items():
        if is_known(tensor) or not tensor.is_floating_point():
            continue
        if not tensor.is_cpu or tensor.dtype == torch.bfloat16:
            flags[name] = tensor.isfinite().all()
        elif not is_finite(tensor):
            names.append(name)
    if flags:
        device = next(iter(flags.values())).device
        verdicts = torch.stack([flag.to(device) for flag in flags.values()]).tolist()
        names += [name for name, holds in zip(flags, verdicts, strict=True) if not holds]
    return names


def read_flags(flags: Sequence[torch.Tensor], tensors: Iterable[torch.Tensor]) -> bool:
    """Tells whether some tensors of booleans are all true. The same wait for a GPU finds which `tensors` are finite.

    What passes there is noted, so that no request of a batch has to wait for its own part again.
    """
    if not all(flag.all() for flag in flags if flag.is_cpu):
        return False
    unread = [flag for flag in flags if not (flag.is_cpu or is_known(flag))]
    floats = [tensor for tensor in tensors if not tensor.is_cpu and tensor.dtype in _SUMMED and not is_known(tensor)]
    if not (unread or floats):
        return True
    device = (unread or floats)[0].device
    verdicts = [flag.all().reshape(1).to(device) for flag in unread]
    if floats:
        # A few kernels for all of a cache. A sum that overflows is only left for `names_not_finite` to look at.
        sums = torch._foreach_norm(floats, 1, dtype=torch.float32)
        verdicts.append(torch.stack([total.to(device) for total in sums]).isfinite())
    passed = torch.cat(verdicts).tolist()
    for tensor, holds in zip((*unread, *floats), passed, strict=True):
        if holds:
            note_as_finite(tensor)
    return all(passed[: len(unread)])


def is_finite(tensor: torch.Tensor) -> bool:
    """Reads all of one tensor."""
    if not tensor.is_floating_point():
        return True
    if not tensor.is_cpu or tensor.dtype == torch.bfloat16:
        return bool(tensor.isfinite().all())
    # On small tensors NumPy takes a fraction of PyTorch's time, and a search of bytes less than NumPy's `all`.
    return b"\0" not in np.isfinite(as_numpy(tensor)).tobytes()


def is_known(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor, or the one that it is a view of, has passed its check and not changed since."""
    if not _records:
        return False
    base = tensor._base
    return (base is not None and note_of(base) is not None) or note_of(tensor) is not None
