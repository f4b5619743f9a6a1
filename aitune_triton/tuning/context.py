"""What all the modules of one model are tuned with."""

from dataclasses import dataclass
from pathlib import Path

from ..backends.target import Target
from ..records.options import TuneOptions
from ..runtime.values.class_names import ClassTable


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
    """Requests will be interleaved, if a module runs in a loop."""
