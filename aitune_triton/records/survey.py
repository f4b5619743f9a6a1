"""What was learnt by running the samples and the probes in PyTorch."""

from dataclasses import dataclass

from ..runtime.specs import Interface, SetUp
from .stored_calls import EntryCall


@dataclass(frozen=True)
class Survey:
    """The entry model's interface, and calls with PyTorch's answers."""

    interface: Interface
    calls: tuple[EntryCall, ...]
    why_not_merged: str | None
    kept_values: tuple[str, ...]
    """Attributes and globals that a call changes."""
    notes: tuple[str, ...]
    own_limits: tuple[str, ...] = ()
    """Where the model itself stopped taking larger inputs."""
    why_not_interleaved: str | None = None
    set_up: SetUp | None = None
    """None if the first call changes nothing."""
    allows_batch_requests: bool = False
    """The claim of `batch_requests` was checked, and holds."""
    written_objects: tuple[str, ...] = ()
    """The paths of the large objects that a call wrote to."""
