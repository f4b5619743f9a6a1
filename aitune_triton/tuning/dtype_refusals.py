"""Remembers that a backend has no kernels for a 16-bit dtype, so that it is not asked again for each child module."""

import re

from ..errors import AttemptFailedError, DisagreementError, NotRunError
from ..records.capture import Recording
from ..runtime.values.dtypes import dtype_name

# How the backends say it. ONNX Runtime names no dtype when it finds no kernel, but has a way round for float16.
_REFUSALS = {
    "bfloat16": re.compile(r"NOT_IMPLEMENTED|\b(bfloat16|bf16)\b", re.IGNORECASE),
    "float16": re.compile(r"computes in float16"),
}


class DtypeRefusals:
    """The first refusal of each dtype by each backend."""

    def __init__(self) -> None:
        self._reasons: dict[tuple[str, str | None], str] = {}

    def note(self, backend: str, recording: Recording, error: AttemptFailedError) -> None:
        """Keeps a failure to compile a module as it is, if that was a refusal of its dtype."""
        dtype = _half_dtype_of(recording)
        if dtype and not isinstance(error, DisagreementError | NotRunError) and _REFUSALS[dtype].search(str(error)):
            self._reasons.setdefault((backend, dtype), f"{backend} has refused {dtype} ({error})")

    def reason(self, backend: str, recording: Recording) -> str | None:
        """Says why the backend is not tried on this module, or returns None."""
        return self._reasons.get((backend, _half_dtype_of(recording)))


def _half_dtype_of(recording: Recording) -> str | None:
    dtypes = {dtype_name(weight.dtype) for weight in recording.module.parameters()}
    dtypes |= {dtype for group in recording.groups for dtype, _, _ in group.signature[1]}
    return next((dtype for dtype in _REFUSALS if dtype in dtypes), None)
