"""A server's processes and connections, as /proc shows them."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_REAPING_SECONDS, _SECONDS_BETWEEN_LOOKS = 10, 1
_PYTHON_BACKEND = "triton_python"
_ESTABLISHED = "01"


class Process(NamedTuple):
    """One line of the process table."""

    id: int
    name: str
    is_dead: bool
    parent: int
    group: int
    cpu_seconds: float


def processes() -> Iterator[Process]:
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):  # It has just ended.
            start, _, rest = (path / "stat").read_text(errors="replace").rpartition(")")
            state, parent, group, *figures = rest.split()
            seconds = (int(figures[8]) + int(figures[9])) / os.sysconf("SC_CLK_TCK")
            yield Process(int(path.name), start.partition("(")[2], state == "Z", int(parent), int(group), seconds)


def children_of(parent: int) -> list[Process]:
    return [process for process in processes() if process.parent == parent]


def python_models() -> set[Path]:
    """Returns the files that Triton's Python processes run, which each has as its first argument."""
    files = set()
    for process in (process for process in processes() if process.name.startswith(_PYTHON_BACKEND)):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            files.add(Path(os.fsdecode(Path(f"/proc/{process.id}/cmdline").read_bytes().split(b"\0")[1])).resolve())
    return files


def cpu_seconds_of(group: int) -> float:
    return sum(process.cpu_seconds for process in processes() if process.group == group)


def connections_to(port: int) -> list[int]:
    """Returns, for each connection to a port on this side, the bytes that its client has yet to receive."""
    tables = [path.read_text() for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    ours = [row for row in rows if row[3] == _ESTABLISHED and int(row[1].rpartition(":")[2], 16) == port]
    return [int(row[4].partition(":")[0], 16) for row in ours]


class PythonProcesses:
    """Notices when a process of Triton's Python backend has died.

    No release since 24.06 replaces one, and before 26.04 the server stays "ready".
    """

    def __init__(self, server: int) -> None:
        self._server = server
        self._expected: set[int] = set()
        self._last_seen_well = self._next_look = time.monotonic()

    def expect_the_present_ones(self) -> None:
        """Notes the processes once the models are loaded for good. From 25.12 a dead one leaves no trace."""
        self._expected = {child.id for child in children_of(self._server) if child.name.startswith(_PYTHON_BACKEND)}

    def one_has_died(self) -> bool:
        """Tells whether a process is gone or stays a zombie. It looks at most once a second."""
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        children = children_of(self._server)
        if not any(child.is_dead for child in children):
            self._last_seen_well = time.monotonic()
        is_never_reaped = time.monotonic() > self._last_seen_well + _REAPING_SECONDS
        return is_never_reaped or bool(self._expected - {child.id for child in children if not child.is_dead})
