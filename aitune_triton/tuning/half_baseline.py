"""PyTorch in fp16: not a candidate, but what a user with a GPU would otherwise run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..errors import summarize
from ..records.options import PYTORCH
from ..records.tuning import Attempt, Status
from .exported_graph import ExportedGraph
from .race import TimedCandidate, race, speedup
from .replay import Replayer

_NAME = f"{PYTORCH} fp16"


def half_baseline(
    path: str, graphs: Sequence[ExportedGraph], replayer: Replayer, rows: Sequence[int], device: str
) -> Attempt:
    """Times PyTorch in half precision, under autocast, which leaves the user's module as it is."""
    kind = torch.device(device).type

    def in_half(arguments: Mapping[str, Any]) -> Any:
        with torch.autocast(kind, torch.float16):
            return replayer.at_full_speed(arguments)

    full = TimedCandidate(lambda: [replayer.at_full_speed] * len(graphs), rows)
    timed = {PYTORCH: full, _NAME: replace(full, open_functions=lambda: [in_half] * len(graphs))}
    try:
        with torch.autocast(kind, enabled=False):  # The casts of weights are kept until the outermost block ends.
            costs = race(timed, graphs, replayer, device)
    except RuntimeError as error:  # Such as an operator that autocast forbids, or a fill value that overflows.
        return Attempt(path, _NAME, Status.NOT_RUN, summarize(error))
    reason = "under autocast; its answers are not checked"
    gain = speedup(costs[_NAME], costs[PYTORCH])
    return Attempt(path, _NAME, Status.FOR_COMPARISON, reason, speedup=gain.median, speedup_range=gain.range)
