"""Lets the graphs of a module read its weights where PyTorch holds them, so that a device has each weight once.

A graph asks for a weight by a digest of its content. So it never gets other values than those that it was compiled
with, and the guard notices any later change to a module's parameters.
"""

import contextlib
import contextvars
import hashlib
import weakref
from collections.abc import Callable, Iterator

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..state.cells import MAX_COMPARED_ITEMS, bytes_of, is_dense, version_of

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


def find_weights(digests: set[str], load: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns each weight: the lender's own, or else the one that another graph has loaded, or else a new one."""
    lent = {_remembered_digest(weight): weight for weight in _on_offer()}
    found = {}
    for digest in digests:
        weight = lent.get(digest, _loaded.get(digest))
        if weight is None:
            weight = _loaded[digest] = load(digest)
        found[digest] = weight
    return found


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
