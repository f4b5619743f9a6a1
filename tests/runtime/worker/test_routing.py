"""Graphs that froze the same values share one check of them."""

from dataclasses import make_dataclass

from torch import nn

from aitune_triton.runtime.specs import Reads, ServedGraph
from aitune_triton.runtime.state.frozen import FrozenState, ReadState
from aitune_triton.runtime.worker.routing import _with_shared_reads

Contract = make_dataclass("Contract", ["reads"])


def test_only_names_that_found_the_same_values_are_shared_and_each_is_still_watched():
    module = nn.Identity()
    module.scale, module.shift = 2, 1
    traced = [("scale", "absent"), ("scale", "missing"), ("scale", "shift")]
    reads = [Reads(names, (), ReadState(module, names, ()).digest) for names in traced]
    shared = [graph.contract.reads for graph in _with_shared_reads([ServedGraph(Contract(r), ()) for r in reads])]
    assert shared[0] == shared[1] != shared[2] == reads[2]
    state = FrozenState(module, shared[0])
    module.shift = 5
    assert not state.has_changed()
    module.missing = True
    assert state.has_changed()
