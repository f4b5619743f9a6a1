"""Rewrites a graph for long sequences: attention in blocks, a KV cache that is read in place, and fused norms."""

from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ..graph_store import store_model
from .blockwise_attention import run_attention_in_blocks
from .cache_in_place import read_caches_in_place
from .every_result import offer_every_result
from .rms_norm import fuse_rms_norms

_MIN_OPSET = 18
"""From this one on, the operators that the rewrites read and write take their axes as inputs."""


def rewrite_for_long_sequences(path: Path, store: Path, may_be_long: bool, cache_outputs: Collection[str]) -> Path:
    """Returns the new file in `store`, or `path` if there is nothing to change."""
    model = ir.load(path)
    if model.opset_imports.get("", 0) < _MIN_OPSET:
        return path
    has_cache = read_caches_in_place(model, cache_outputs)
    if has_cache:
        offer_every_result(model.graph, cache_outputs)
        fuse_rms_norms(model.graph)
    has_blocks = may_be_long and run_attention_in_blocks(model.graph)
    if not (has_cache or has_blocks):
        return path
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    return store_model(model, store)
