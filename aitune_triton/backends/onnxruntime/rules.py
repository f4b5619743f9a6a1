"""What Triton's native `onnxruntime` backend refuses."""

from collections.abc import Iterator

from ...records.releases import Release
from ..native_rules import Config, NativeRules

_FIRST_WITH_BFLOAT16 = "26.03"


class OnnxRuntimeRules(NativeRules):
    """A config may pin an input's dynamic axis; an output must match exactly."""

    def exchanges(self, dtype: str, release: Release | None) -> bool:
        is_too_old = dtype == "bfloat16" and release is not None and release.name < _FIRST_WITH_BFLOAT16
        return super().exchanges(dtype, release) and not is_too_old

    def size_fits(self, declared: int, real: int, side: str) -> bool:
        return declared == real or (real == -1 and side == "input")

    def config_problems(self, config: Config, profiles: int) -> Iterator[str]:
        for key, parameter in config.get("parameters", {}).items():
            if key.endswith("_op_thread_count") and not parameter["string_value"].isdigit():
                yield f"parameter {key!r} must be a whole number"
            if key == "execution_mode" and parameter["string_value"] not in ("0", "1"):
                yield "parameter 'execution_mode' must be 0 or 1"
