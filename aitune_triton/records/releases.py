"""What each release of NVIDIA's Triton image can load."""

import re
from dataclasses import dataclass, replace

from ..errors import BadInputError


@dataclass(frozen=True)
class Release:
    """One release, with its ONNX Runtime and its TensorRT."""

    name: str
    onnxruntime: str
    ir_version: int
    opset: int
    tensorrt_major: int

    @property
    def python(self) -> str:
        return "3.10" if self.name <= "24.10" else "3.12"


# Each row holds until the next one.
_CHANGES = (
    Release("24.10", "1.19.2", 10, 21, 10),
    Release("24.12", "1.20.1", 10, 21, 10),
    Release("25.03", "1.21.0", 10, 22, 10),
    Release("25.05", "1.22.0", 10, 22, 10),
    Release("25.08", "1.23", 11, 23, 10),
    Release("26.02", "1.24", 13, 25, 10),
    Release("26.06", "1.24.4", 13, 25, 11),
    Release("26.07", "1.27.0", 13, 26, 11),
    Release("26.08", "1.28.0", 13, 26, 11),
)
NEWEST_RELEASE = _CHANGES[-1].name
_LAST_PLAUSIBLE = "39.12"


def find_release(name: str) -> Release:
    oldest = _CHANGES[0].name
    if not (re.fullmatch(r"\d\d\.(0[1-9]|1[0-2])", name) and oldest <= name <= _LAST_PLAUSIBLE):
        raise BadInputError(f"--triton-release takes YY.MM from {oldest}, such as {NEWEST_RELEASE}, not {name!r}.")
    return replace([release for release in _CHANGES if release.name <= name][-1], name=name)
