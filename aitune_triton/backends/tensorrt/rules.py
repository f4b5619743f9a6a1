"""What Triton's native `tensorrt` backend refuses."""

from collections.abc import Iterator

from ...records.releases import Release
from ..native_rules import Config, NativeRules

_DTYPES = ("float32", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool")


class TensorRTRules(NativeRules):
    """A plan runs on GPU instances, and its config lists every tensor."""

    needs_every_output = True
    takes_rank_0 = False

    def exchanges(self, dtype: str, release: Release | None) -> bool:
        return dtype in _DTYPES

    def config_problems(self, config: Config, profiles: int) -> Iterator[str]:
        for group in config.get("instance_group", ()):
            if group.get("kind") == "KIND_CPU":
                yield "a plan needs GPU instances"
            for profile in group.get("profile", ()):
                if not profile.isdigit() or int(profile) >= profiles:
                    yield f"the plan has no profile {profile!r}"
