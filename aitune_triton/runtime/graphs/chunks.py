"""Runs some positions of a prompt, given the cache of those before them."""

from collections.abc import Sequence
from typing import cast

import torch

from ..specs import Chunking, Contract
from .finite import names_not_finite, read_flags
from .guard import CHECKS_HOLD, Guard
from .kv_cache import Layers, with_room
from .tensors import Runner, Tensors

Block = dict[tuple[str, ...], torch.Tensor]
"""Some positions of a cache. Its tensors of one form are stacked, so that a single copy moves them all."""


def block_of(cache: Tensors, axis: int, start: int, length: int) -> Block:
    """Copies those positions into the host's memory."""
    stacks = {names: [cache[name].narrow(axis, start, length) for name in names] for names in _names_by_form(cache)}
    return {names: torch.stack(layers).cpu() for names, layers in stacks.items()}


def _names_by_form(cache: Tensors) -> list[tuple[str, ...]]:
    groups: dict[object, list[str]] = {}
    for name, tensor in cache.items():
        groups.setdefault((tensor.shape, tensor.dtype, tensor.device), []).append(name)
    return list(map(tuple, groups.values()))


class ChunkRunner:
    """Pairs the graph that starts a prompt with the one that goes on from a cache. Both name their outputs alike."""

    def __init__(self, chunking: Chunking, first: tuple[Contract, Runner], later: tuple[Contract, Runner]) -> None:
        self.chunking = chunking
        self._first, self._later = ((Guard(contract), runner) for contract, runner in (first, later))

    def run(self, prompt: Tensors, start: int, end: int, cache: Tensors) -> Tensors | None:
        """Returns the outputs that the prompt's first `end` positions would give, or None if a guard objects.

        `cache` holds the cache outputs of the first `start` positions.
        """
        chunking = self.chunking
        feed = prompt | {name: prompt[name][:, start:end] for name in chunking.tokens}
        feed |= {name: prompt[name][:, :end] for name in chunking.masks}
        if start:
            feed |= {name: cache[output] for output, name in chunking.cache}
        guard, runner = self._later if start else self._first
        if not guard.takes_feed(feed):
            return None
        outputs = runner(feed)
        checks_hold = read_flags([outputs[CHECKS_HOLD]] if CHECKS_HOLD in outputs else [], outputs.values())
        return outputs if checks_hold and not names_not_finite(self.cache_in(outputs)) else None

    def cache_in(self, outputs: Tensors) -> Tensors:
        return {output: outputs[output] for output, _ in self.chunking.cache}

    def join(self, cache: Tensors, blocks: Sequence[Block], final_length: int, device: torch.device) -> Tensors:
        """Returns a cache, which may be empty, and then the blocks, with room where a graph can append in place."""
        axis, joined = self.chunking.axis, Tensors()
        for names in blocks[0] if blocks else _names_by_form(cache):
            parts: list[Layers] = [[cache[name] for name in names]] if cache else []
            parts += [cast(Layers, block[names]) for block in blocks]
            example = parts[0][0]
            if device.type == "cpu" and example.dtype == torch.float32 and axis == example.ndim - 2:
                layers = with_room(parts, final_length)
            else:
                layers = [torch.cat([part.to(device) for part in layer], axis) for layer in zip(*parts, strict=True)]
            joined.update(zip(names, layers, strict=True))
        return joined
