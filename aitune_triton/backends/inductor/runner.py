"""Runs an AOTInductor package on torch tensors."""

import json
from pathlib import Path

import torch

from ...runtime.graphs.guard import Tensors
from ...runtime.specs import Port
from ...runtime.values.dtypes import dtype_name

PORTS_KEY = "aitune_triton.ports"
"""In a package's metadata."""


class PackageRunner:
    """Runs a package, on PyTorch's own threads and its current CUDA stream."""

    def __init__(self, path: Path, device: str = "cpu", threads: int = 0) -> None:
        index = torch.device(device).index
        gpu = -1 if index is None else index
        # `aoti_load_package` imports the whole compiler and runs g++, which a server need not have.
        self._package = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, gpu)
        inputs, outputs, self._devices = json.loads(self._package.get_metadata()[PORTS_KEY])
        self.inputs, self.outputs = (
            tuple(Port(name, dtype, tuple(shape)) for name, dtype, shape in side) for side in (inputs, outputs)
        )

    def __call__(self, feed: Tensors) -> Tensors:
        tensors = [_as_input(feed[p.name], p, device) for p, device in zip(self.inputs, self._devices, strict=True)]
        made = self._package.boxed_run(tensors)
        return {port.name: tensor for port, tensor in zip(self.outputs, made, strict=True)}


def _as_input(tensor: torch.Tensor, port: Port, device: str) -> torch.Tensor:
    """Checks and lays out one input. A package reads memory as it was compiled to, and checks nothing."""
    has_shape = tensor.ndim == len(port.shape) and all(
        size in (-1, given) for size, given in zip(port.shape, tensor.shape, strict=True)
    )
    if dtype_name(tensor.dtype) != port.dtype or not has_shape:
        given = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
        raise TypeError(f"{port.name!r} must be {port.dtype}{list(port.shape)}, not {given}")
    return tensor.detach().to(device).contiguous()
