"""What Triton's native `torch_aoti` platform refuses."""

from ...records.releases import Release
from ..native_rules import NativeRules

_FIRST_WITH_BATCHING = "26.06"
UNKNOWN_DTYPES = ("bfloat16", "uint16", "uint32", "uint64")


class InductorRules(NativeRules):
    """The rules of a backend that knows a package's inputs and outputs only by their places."""

    def exchanges(self, dtype: str, release: Release | None) -> bool:
        return super().exchanges(dtype, release) and dtype not in UNKNOWN_DTYPES

    def why_no_batches(self, release: Release) -> str | None:
        if release.name < _FIRST_WITH_BATCHING:
            return f"Triton batches Inductor's packages only from {_FIRST_WITH_BATCHING}"
        return None
