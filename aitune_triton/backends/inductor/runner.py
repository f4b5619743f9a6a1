"""Runs an AOTInductor package on torch tensors."""

import json
import weakref
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch

from ...runtime.graphs.guard import Tensors
from ...runtime.graphs.lent_weights import find_weights
from ...runtime.specs import Port
from ...runtime.values.dtypes import dtype_name

PORTS_KEY = "aitune_triton.ports"
"""In a package's metadata."""

WEIGHTS_LIST = "extra/aitune-weights.json"
"""A package that holds no weights has this member, which gives their digests."""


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
        if digests := _listed_weights(path):
            self._take_weights(digests, path)

    def _take_weights(self, digests: dict[str, str], path: Path) -> None:
        """Has the package read its weights in place, from the module or from one copy that all graphs share."""
        self._weights = find_weights(set(digests.values()), path)
        with torch.inference_mode(False):
            views = {name: _alias(self._weights[digest]) for name, digest in digests.items()}
        # A constant that is left out would be a null pointer, and PyTorch only warns of some.
        if missing := set(self._package.get_constant_fqns()) - views.keys():
            raise RuntimeError(f"the package needs weights that were not saved with it: {sorted(missing)[:3]}")
        self._package.load_constants(views, False, True, True)
        weakref.finalize(self, _release, list(views.values()))

    def __call__(self, feed: Tensors) -> Tensors:
        tensors = [_as_input(feed[p.name], p, device) for p, device in zip(self.inputs, self._devices, strict=True)]
        made = self._package.boxed_run(tensors)
        return {port.name: tensor for port, tensor in zip(self.outputs, made, strict=True)}


def _listed_weights(package: Path) -> dict[str, str]:
    """Returns, by name, the digest of each weight that a package does not hold."""
    with zipfile.ZipFile(package) as archive:
        member = next((name for name in archive.namelist() if name.endswith(WEIGHTS_LIST)), None)
        return dict(json.loads(archive.read(member))) if member else {}


def _alias(weight: torch.Tensor) -> torch.Tensor:
    """Returns another tensor on the same memory. Unlike a view, it can be emptied without counting as a write."""
    memory, offset = weight.untyped_storage(), weight.storage_offset()
    return weight.new_empty(0).set_(memory, offset, weight.shape, weight.stride())


def _release(aliases: Iterable[torch.Tensor]) -> None:
    """Frees the memory of the tensors that a package was given. It never drops its references to them."""
    for alias in aliases:
        alias.data = alias.new_empty(0)


def _as_input(tensor: torch.Tensor, port: Port, device: str) -> torch.Tensor:
    """Checks and lays out one input. A package reads memory as it was compiled to, and checks nothing."""
    has_shape = tensor.ndim == len(port.shape) and all(
        size in (-1, given) for size, given in zip(port.shape, tensor.shape, strict=True)
    )
    if dtype_name(tensor.dtype) != port.dtype or not has_shape:
        given = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
        raise TypeError(f"{port.name!r} must be {port.dtype}{list(port.shape)}, not {given}")
    return tensor.detach().to(device).contiguous()
