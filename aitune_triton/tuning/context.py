"""Holds what all the modules of one model are tuned with."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from ..backends.target import Target
from ..records.capture import Recording
from ..records.options import TuneOptions
from ..runtime.values.class_names import ClassTable
from .cache import BuildCache
from .dtype_refusals import DtypeRefusals


@dataclass(frozen=True)
class TuningContext:
    """The user's options, this machine, and how the graphs will be used."""

    options: TuneOptions
    target: Target
    classes: ClassTable
    scratch: Path
    merged_rows: int
    """The most rows of different requests that one call can hold."""
    has_own_judge: bool = False
    """`accept` or `accuracy_gate` says whether a lower precision is good enough."""
    is_served: bool = True
    is_raced_again: bool = False
    """A search on the live server follows, and is the better judge of a near tie with PyTorch."""
    joins_calls: bool = False
    """The calls of different requests will be batched."""
    batch_requests: bool = False
    """Whole requests are merged, and so PyTorch gets their rows in one call too."""
    traces: BuildCache | None = None
    """Where traces are kept for the next checkpoint."""
    refusals: DtypeRefusals = field(default_factory=DtypeRefusals)
    started: float = field(default_factory=time.monotonic)

    @property
    def why_time_is_up(self) -> str | None:
        if time.monotonic() - self.started < self.options.tune_time:
            return None
        return f"tuning was stopped after {self.options.tune_time:g} s; --tune-time allows more"

    def why_not_exported(self, recording: Recording) -> str | None:
        """Says why no further graph of a module is worth starting, or returns None."""
        refusals = [self.refusals.reason(backend.name, recording) for backend in self.target.backends]
        if all(refusals):
            return "; ".join(map(str, refusals))
        return self.why_time_is_up
