"""Keeps the KV cache of earlier prompts, so that a prompt which starts like one of them computes only the rest.

Entries are copies that no request's code can reach. Each is a block of positions, and its key is a hash of all that
leads up to its end. Prompts therefore share the blocks of their common start.
"""

import collections
import hashlib
import itertools
import threading
from collections.abc import Sequence

import torch

from ..graphs.chunks import Block, block_of
from ..graphs.tensors import Tensors

BLOCK_POSITIONS = 16


def block_keys(context: object, whole: Tensors, by_position: Tensors) -> list[bytes]:
    """Returns the key of each full block of a prompt.

    `by_position` are the inputs that have the positions on axis 1, and `whole` the others. The `repr` of `context`
    stands for all else that counts.
    """
    forms = [(name, tensor.dtype, tensor.shape) for name, tensor in whole.items()]
    forms += [(name, tensor.dtype, tensor.shape[:1]) for name, tensor in by_position.items()]
    digest = hashlib.sha256(ascii((context, forms)).encode())
    for tensor in whole.values():
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy(force=True).tobytes())
    arrays, keys = [tensor.numpy(force=True) for tensor in by_position.values()], []
    for end in range(BLOCK_POSITIONS, arrays[0].shape[1] + 1, BLOCK_POSITIONS):
        for array in arrays:
            digest.update(array[:, end - BLOCK_POSITIONS : end].tobytes())
        keys.append(digest.digest())
    return keys


class PrefixCache:
    """Holds up to `max_bytes` in the host's memory, and drops the blocks that were used longest ago."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0
        self._blocks: collections.OrderedDict[bytes, Block] = collections.OrderedDict()
        self._lock = threading.Lock()

    def find(self, keys: Sequence[bytes]) -> list[Block]:
        """Returns the blocks of the longest start that it has. They must not be written to."""
        with self._lock:
            found = list(itertools.takewhile(self._blocks.__contains__, keys))
            self._mark_as_used(found)
            return [self._blocks[key] for key in found]

    def keep(self, keys: Sequence[bytes], cache: Tensors, axis: int) -> None:
        """Copies the blocks that it lacks out of a prompt's cache, which has its positions along `axis`."""
        block_bytes = BLOCK_POSITIONS * sum(tensor.nbytes // tensor.shape[axis] for tensor in cache.values())
        keys = keys[: self.max_bytes // block_bytes]
        with self._lock:
            for number, key in enumerate(keys):
                if key not in self._blocks:
                    self._blocks[key] = block_of(cache, axis, number * BLOCK_POSITIONS, BLOCK_POSITIONS)
                    self.held_bytes += block_bytes
            self._mark_as_used(keys)
            while self.held_bytes > self.max_bytes:
                _, dropped = self._blocks.popitem(last=False)
                self.held_bytes -= sum(tensor.nbytes for tensor in dropped.values())

    def _mark_as_used(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):  # A block is of no use without those before it, so it goes first.
            self._blocks.move_to_end(key)
