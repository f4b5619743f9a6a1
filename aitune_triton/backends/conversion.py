"""A change that a candidate makes to an exported graph before it is compiled."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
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
    share_in_float: float = 0
    """Of the layers: those that a lower precision hurts most."""
    last_in_float: bool = False

    def read_feeds(self) -> Iterator["Arrays"]:
        """Yields the recorded inputs, one call at a time."""
        import numpy as np

        for path in self.feeds:
            with np.load(path) as arrays:
                yield dict(arrays)


@dataclass(frozen=True)
class Conversion:
    """One way to change a graph. It names its functions as `module:name`, so listing it imports nothing heavy."""

    name: str
    precision: str
    function: str
    suits: str | None = None
    """A function that tells whether an exported file could gain from it."""
    mixes_rows: bool = False
    cpu_only: bool = False
    only_for: str | None = None
    """The one backend that has it."""
    first_release: str = ""
    """Of Triton, that loads its result."""
    share_in_float: float = 0
    last_in_float: bool = False
    gentler: "Conversion | None" = None
    """What to try if this one is too rough."""

    def fits(self, backend: str, device: str, release: str) -> bool:
        """Tells whether it can be used with that backend, device and release of Triton."""
        is_at_home = self.only_for in (None, backend) and (device == "cpu" or not self.cpu_only)
        return is_at_home and release >= self.first_release

    def apply(self, job: ConversionJob) -> Path:
        """Converts a graph, and returns the new file."""
        convert: Callable[[ConversionJob], Path] = pkgutil.resolve_name(self.function)
        return convert(replace(job, share_in_float=self.share_in_float, last_in_float=self.last_in_float))

    def could_help(self, source: Path) -> bool:
        """Tells whether an exported file could gain from it."""
        return self.suits is None or bool(pkgutil.resolve_name(self.suits)(source))
