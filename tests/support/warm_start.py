"""Imported by a process that builds are forked from: it pays once for what the first export of each would."""

import gc

import torch

import aitune_triton.workflow.building  # noqa: F401
from aitune_triton.export.exporter_settings import exporting
from aitune_triton.export.torch_compat import exporter_stages

with exporting(_module := torch.nn.ReLU()):
    _program = torch.export.export(_module, (torch.ones(2),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    exporter_stages.translate(exporter_stages.decompose(_program, (), {}), {})
gc.freeze()
