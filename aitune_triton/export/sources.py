"""The files that a trace is written to, for a backend to compile."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..runtime.graphs.guard import CHECKS_HOLD
from .trace import Trace


@dataclass(frozen=True)
class Piece:
    """A graph in one file: all of a trace, or one step of an ensemble."""

    module: str
    path: Path
    inputs: Sequence[str]
    outputs: Sequence[str]


@dataclass(frozen=True)
class Source:
    """A trace in one format."""

    pieces: Sequence[Piece]
    notes: Sequence[str] = ()
    """What the report must say about it."""


def tap_names(trace: Trace) -> list[tuple[str, list[str]]]:
    """Lists each call of a module to cut at: its path, and the outputs that hold what it made."""
    return [(owner, [f"step.{step}.{n}" for n in range(count)]) for step, (owner, count) in enumerate(trace.taps)]


def output_names(trace: Trace) -> list[str]:
    """Returns the names of all that the program returns."""
    taps = [name for _, names in tap_names(trace) for name in names]
    return [*(name for name, _, _ in trace.outcome.outputs), *taps, CHECKS_HOLD]
