"""A change that a candidate makes to an exported graph before it is compiled."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..runtime.values.wire import Arrays


@dataclass(frozen=True)
class ConversionJob:
    """A graph to convert. Its inputs and outputs keep their dtypes."""

    source: Path
    folder: Path
    feeds: Sequence[Path]
    """Recorded inputs, the smallest first."""
    symmetric: bool = False
    """The backend takes only symmetric quantisation, with biases in floats."""

    def read_feeds(self) -> Iterator["Arrays"]:
        import numpy as np

        for path in self.feeds:
            with np.load(path) as arrays:
                yield dict(arrays)


@dataclass(frozen=True)
class Conversion:
    """Its functions are named as `module:name`, so that listing conversions imports nothing heavy."""

    name: str
    precision: str
    function: str
    suits: str | None = None
    """A function that tells whether an exported file could gain from it."""
    mixes_rows: bool = False
    cpu_only: bool = False
    only_for: str | None = None
    """The one backend that has it."""

    def fits(self, backend: str, device: str) -> bool:
        return self.only_for in (None, backend) and (device == "cpu" or not self.cpu_only)

    def apply(self, job: ConversionJob) -> Path:
        convert: Callable[[ConversionJob], Path] = pkgutil.resolve_name(self.function)
        return convert(job)

    def could_help(self, source: Path) -> bool:
        return self.suits is None or bool(pkgutil.resolve_name(self.suits)(source))
