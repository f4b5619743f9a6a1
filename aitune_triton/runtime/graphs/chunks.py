"""Runs some positions of a prompt, given the cache of those before them."""

from collections.abc import Sequence

import torch

from ..specs import Chunking, Contract
from .finite import names_not_finite, read_flags
from .guard import CHECKS_HOLD, Guard
from .kv_cache import names_by_shape, with_room
from .tensors import Runner, Tensors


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

    def join(self, parts: Sequence[Tensors], final_length: int, device: torch.device) -> Tensors:
        """Joins consecutive parts of a cache, with room to grow where a graph can append in place."""
        axis, joined = self.chunking.axis, Tensors()
        is_on_cpu = device.type == "cpu"
        floats = [name for name, t in parts[0].items() if is_on_cpu and t.dtype == torch.float32 and axis == t.ndim - 2]
        for names in names_by_shape(parts[0], floats):
            layers = with_room([[part[name] for name in names] for part in parts], final_length)
            joined.update(zip(names, layers, strict=True))
        others = [name for name in parts[0] if name not in joined]
        return joined | {name: torch.cat([part[name].to(device) for part in parts], axis) for name in others}
