"""Finds a module's graphs for each of the states in which it was called, such as one for each adapter."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..errors import AttemptFailedError
from ..records.capture import CallGroup, Recording
from ..runtime.state.frozen import ReadState
from .exported_graph import ExportedGraph
from .graph_choice import GraphChooser


class StateChooser:
    """Runs a `GraphChooser` for each state. The first one is the commonest, and has to succeed."""

    def __init__(self, recording: Recording, chooser_for: Callable[[Recording], GraphChooser]) -> None:
        self._recording = recording
        self._chooser_for = chooser_for
        self.gaps: list[str] = []
        """Why some calls stay in PyTorch."""
        self.has_a_trace = False

    def choose(self) -> list[ExportedGraph]:
        """Returns the graphs for all states. A state gets none of its own if an earlier state's graphs fit it.

        If the first state fails, this raises. A later one that fails is noted in `gaps`.
        """
        by_state: dict[object, list[CallGroup]] = {}
        for group in self._recording.groups:
            by_state.setdefault(group.enter_state, []).append(group)
        graphs: list[ExportedGraph] = []
        for groups in by_state.values():
            needed = tuple(group for group in groups if not self._has_graphs(group, graphs))
            if not needed:
                continue
            chooser = self._chooser_for(replace(self._recording, groups=needed))
            try:
                graphs += chooser.choose()
            except AttemptFailedError as error:
                if not graphs:
                    raise
                self.gaps.append(f"in one of its states, {error}")
            else:
                self.gaps += chooser.gaps
            finally:
                self.has_a_trace |= chooser.has_a_trace
        return graphs

    def _has_graphs(self, group: CallGroup, graphs: Sequence[ExportedGraph]) -> bool:
        """Tells whether the group's state differs from an earlier one only in what those traces did not read."""
        by_state: dict[object, list[ExportedGraph]] = {}
        for graph in graphs:
            if graph.group.signature == group.signature:
                by_state.setdefault(graph.group.enter_state, []).append(graph)
        group.enter_state()
        return any(all(map(self._fits_the_present_state, earlier)) for earlier in by_state.values())

    def _fits_the_present_state(self, graph: ExportedGraph) -> bool:
        reads = graph.contract.reads
        return ReadState(self._recording.module, reads.names, reads.homes).digest == reads.digest
