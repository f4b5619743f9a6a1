"""Finds a size between the recorded ones that no graph takes, and makes up a call of that size."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ..records.capture import CallGroup, RecordedCall
from ..runtime.graphs.guard import Guard
from .exported_graph import ExportedGraph
from .replay import Replayer
from .sizes import families, varying_axes

logger = logging.getLogger(__name__)

_MAX_SIZES_TRIED = 4096


def call_in_a_hole(group: CallGroup, graphs: Sequence[ExportedGraph], replayer: Replayer) -> RecordedCall | None:
    """Returns a made-up call, between the recorded sizes, that PyTorch answers and no graph takes; or else None."""
    seen = [call.sizes for call in group.calls]
    axes = varying_axes(seen)
    # A number such as a cache's length has to fit the tensors, in a way that only the model knows.
    if not graphs or any(place == len(group.tensor_names) for place, _ in axes):
        return None
    guards = [Guard(graph.contract) for graph in graphs]
    for base in (graph.calls[0] for graph in graphs):
        for family in families(axes, seen):
            low = max(family.low, 2) if family.leader[1] else family.low  # A length of 1 alone is not worth a graph.
            sizes = range(low, family.high + 1)[:_MAX_SIZES_TRIED]
            hole = next((n for n in sizes if not any(guard.takes(family.at(n, base.sizes)) for guard in guards)), None)
            if hole is None:
                continue
            call = base.resized({axis: hole + offset for axis, offset in family.offsets.items()}, f"size {hole}")
            try:
                replayer.in_pytorch(replayer.arguments(group, call))
            except Exception as error:
                logger.debug("PyTorch does not answer %s either: %r", call.origin, error)
            else:
                return replace(call, must_answer=False, is_beyond=True)
    return None
