"""Lets the graphs of a module read its weights where PyTorch holds them, so that a device has each weight once.

A graph asks for a weight by a digest of its content. So it never gets other values than those that it was compiled
with, and the guard notices any later change to a module's parameters.
"""

import contextlib
import contextvars
import hashlib
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..state.cells import MAX_COMPARED_ITEMS, bytes_of, is_dense, version_of

LENT_WEIGHTS_FOLDER = "lent-weights"
"""Beside a graph that holds no weights. It has a file for each, named by its digest, for when there is no lender."""

WEIGHT_INPUT = "weight."
"""An input of a graph whose name is this and a digest takes that weight."""

_ALIGNMENT = 64
"""Compiled kernels assume some of it. A checkpoint that is mapped from a file may have less."""

_lender: contextvars.ContextVar[torch.nn.Module | None] = contextvars.ContextVar("lender", default=None)
_digests = WeakIdKeyDictionary()
_loaded: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()


def weight_digest(weight: torch.Tensor) -> str:
    """Digests a tensor's values, layout and device."""
    digest = hashlib.sha256(f"{weight.dtype}{list(weight.shape)}{weight.stride()}{weight.device}".encode())
    digest.update(bytes_of(weight).data)
    return digest.hexdigest()[:32]


@contextlib.contextmanager
def lending(module: torch.nn.Module | None) -> Iterator[None]:
    """Offers a module's weights to the graphs that are opened meanwhile."""
    token = _lender.set(module)
    try:
        yield
    finally:
        _lender.reset(token)


def save_weight(weight: torch.Tensor, graph: Path) -> str:
    """Writes a weight beside the file of a graph, and returns its digest."""
    folder, digest = graph.with_name(LENT_WEIGHTS_FOLDER), weight_digest(weight)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(_without_neighbours(weight.detach()), folder / digest)
    return digest


def weights_among(input_names: Iterable[str], graph: Path) -> dict[str, torch.Tensor]:
    """Returns the tensor for each input of a graph that takes a weight. Other graphs share it while it is held."""
    digests = {name.removeprefix(WEIGHT_INPUT) for name in input_names if name.startswith(WEIGHT_INPUT)}
    return {WEIGHT_INPUT + digest: weight for digest, weight in find_weights(digests, graph).items()}


def find_weights(digests: set[str], graph: Path) -> dict[str, torch.Tensor]:
    """Returns each weight: the lender's own, or else the one that another graph has loaded, or else a new one."""
    lent = {_remembered_digest(weight): weight for weight in _on_offer()} if digests else {}
    found = {}
    for digest in digests:
        weight = lent.get(digest, _loaded.get(digest))
        if weight is None:
            file = graph.with_name(LENT_WEIGHTS_FOLDER) / digest
            weight = _loaded[digest] = torch.load(file, weights_only=True, mmap=True)
        found[digest] = weight
    return found


def _without_neighbours(weight: torch.Tensor) -> torch.Tensor:
    """Copies a view, with its strides, to the start of memory of its own. Kernels take that start to be aligned."""
    if not weight.numel():
        return weight
    span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return weight.as_strided((span,), (1,)).clone().as_strided(weight.shape, weight.stride())


def _on_offer() -> Iterator[torch.Tensor]:
    """Yields the lender's large parameters. A request may write to a small one, while another's graph is running."""
    module = _lender.get()
    if module is not None:
        for weight in module.parameters():
            is_large = is_dense(weight) and weight.numel() > MAX_COMPARED_ITEMS
            if is_large and type(weight) is torch.nn.Parameter and weight.data_ptr() % _ALIGNMENT == 0:
                yield weight


def _remembered_digest(weight: torch.Tensor) -> str:
    state = weight.data_ptr(), version_of(weight)
    known: tuple[object, str] | None = _digests.get(weight)
    if known is None or known[0] != state:
        known = _digests[weight] = state, weight_digest(weight)
    return known[1]
