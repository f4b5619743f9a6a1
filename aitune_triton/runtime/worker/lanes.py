"""Chooses the graphs whose batches may run on one core each. `scheduler.py` decides when they do."""

import os
import pkgutil

import torch

from ..graphs.cache_outputs import cache_outputs_of
from ..specs import ServedGraph, Serving

_MAX_WEIGHT_BYTES = 256 << 20
"""Each lane reads all the weights, so with more of them the lanes would wait for memory."""


def cores_of(serving: Serving) -> int:
    """Returns how many cores this instance's graphs have."""
    return serving.graph_threads or len(os.sched_getaffinity(0))


def may_use_lanes(index: int, graph: ServedGraph, module: torch.nn.Module, serving: Serving) -> bool:
    """Tells whether a graph is worth opening once more, for a single core. Only a padded one's costs are learnt."""
    has_the_load = serving.device == "cpu" and 1 < cores_of(serving) < serving.most_in_flight
    is_padded = graph.joining is not None and graph.joining.graph == index and bool(graph.joining.lengths)
    if serving.batch_requests or not (has_the_load and is_padded) or cache_outputs_of(graph.contract):
        return False
    runners = [step.file and step.runner and pkgutil.resolve_name(step.runner) for step in graph.steps]
    is_small = sum(weight.nbytes for weight in module.parameters()) <= _MAX_WEIGHT_BYTES
    return is_small and all(getattr(runner, "maps_weights", False) for runner in runners)
