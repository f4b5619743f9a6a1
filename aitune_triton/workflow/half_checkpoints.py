"""Decides in which precision a checkpoint that was saved in bfloat16 computes."""

import copy
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ..backends.target import Target
from ..capture.loading.samples import each_sample
from ..errors import UserCodeError, summarize
from ..records.user_model import UserModel
from ..runtime.full_precision import convert_to_fp32, precision_restorer
from ..runtime.values.discovery import data_globals
from ..runtime.values.dtypes import own_precision
from .loading import inspect_samples


def computing_in_fp32(model: UserModel, target: Target) -> tuple[UserModel, list[str]]:
    """Converts bfloat16 weights in place if the target is a CPU, whose backends have no kernels for them.

    Returns the model with samples to match, and notes for the report. `--precision bf16` keeps the weights as they are.
    """
    outermost = [found.module for found in model.pipeline.modules.values() if found.parent is None]
    if target.device != "cpu" or "bf16" in target.precisions or "bf16" not in map(own_precision, outermost):
        return model, []
    samples = iter(model.samples)
    first = list(itertools.islice(samples, 1))
    as_loaded = replace(model, samples=itertools.chain(first, samples))
    everything = [model.pipeline.model, *map(data_globals, model.namespaces.values())]
    restore = precision_restorer(everything)
    convert_to_fp32(everything)
    try:
        inspect_samples(replace(model, samples=map(_sample_in_fp32, copy.deepcopy(first))), 1, 0, range(0))
    except UserCodeError as error:
        restore()
        return as_loaded, [f"The model stays in bf16, as its code fails with fp32 weights ({summarize(error)})."]
    gate = model.accuracy_gate
    if gate:
        read = gate.samples
        gate = replace(gate, samples=lambda: map(_sample_in_fp32, each_sample(read())))
    note = (
        "The weights are in bf16, for which a CPU's backends have no kernels. The model computes in fp32, "
        "and is judged against PyTorch's fp32 answers on the same weights."
    )
    return replace(model, samples=map(_sample_in_fp32, as_loaded.samples), accuracy_gate=gate), [note]


def _sample_in_fp32(sample: Any) -> Any:
    return tree_map(lambda leaf: leaf.float() if getattr(leaf, "dtype", None) is torch.bfloat16 else leaf, sample)
