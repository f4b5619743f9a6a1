"""Shows up to which length some axes of a graph's inputs can be padded without a change to its outputs."""

from collections.abc import Callable, Sequence

import torch

from ..errors import AttemptFailedError
from ..runtime.graphs.guard import CHECKS_HOLD, Runner, Tensors
from ..runtime.specs import Length, TensorAxis
from ..runtime.worker.batching import has_an_empty_row

_GAPS = (1, 6, 3, 2)
_CACHE_LENGTHS = (500, 1000, 2048)
"""A cache outgrows the probes, and a long one is quick to try. The model's own limit may lie below the last."""
_LONGER_CACHE_LENGTHS, _MAX_CACHE_BYTES = (4096, 8192), 512 << 20
"""These are tried too, where one row's cache takes no more than that."""
_NOISE = 10
"""The scale of the floats that stand in the padding during a proof, so that any leak shows."""


class PaddingProof:
    """Pads the recorded `feeds` along `axes`, which all grow together. `names` are the inputs that the graph reads."""

    def __init__(
        self,
        run: Runner,
        takes: Callable[[Tensors], bool],
        agree: Callable[[Tensors, Tensors], bool],
        names: Sequence[str],
        axes: Sequence[TensorAxis],
        feeds: Sequence[Tensors],
    ) -> None:
        self._run = run
        self._takes = takes
        self._agree = agree
        self._names = names
        self._axes = tuple(axes)
        self._masks = tuple(dict.fromkeys(name for name, _ in axes if _is_a_mask([feed[name] for feed in feeds])))
        padded = [feed for feed in feeds if not any(has_an_empty_row(feed[name]) for name in self._masks)]
        self._feeds = sorted(padded, key=self._size_of)

    def length(self, at_end: bool, longest: int) -> Length | None:
        """Returns None if padding changes an output. `longest` is the greatest size at which the graph was proven."""
        if not self._feeds:
            return None
        shortest, widest = self._feeds[0], self._feeds[-1]
        # A row that its own request has padded already must not mind more of it either.
        with_gaps = [feed for feed in self._feeds if any(not feed[name].all() for name in self._masks)]
        grown, most = None, 0
        for feed, gap in zip([shortest, widest, *with_gaps[:1], *with_gaps[-1:]], _GAPS, strict=False):
            if self._takes(padded := self._padded(feed, gap, at_end)):
                found = self._outputs_that_grow(feed, padded, gap, at_end)
                if found is None or grown not in (None, found):
                    return None
                grown, most = found, max(most, self._size_of(padded))
        if grown is None:
            return None
        sizes = {most, min(4 * most, longest), longest, *self._cache_lengths(shortest)}
        proven = 0
        for size in sorted(size for size in sizes if size >= min(most, longest) and size > self._size_of(shortest)):
            padded = self._padded(shortest, gap := size - self._size_of(shortest), at_end)
            if not self._takes(batch := self._beside_a_long_row(padded, gap)):
                continue
            if self._outputs_that_grow(shortest, batch, gap, at_end) != grown:
                break
            proven = size
        return Length(self._axes, grown, at_end, proven, self._masks) if proven else None

    def _cache_lengths(self, feed: Tensors) -> list[int]:
        """Returns no lengths unless a cache is among the axes."""
        cache = [(feed[name], axis) for name, axis in self._axes if feed[name].is_floating_point() and axis > 1]
        position_bytes = sum(tensor.nbytes // tensor.shape[axis] for tensor, axis in cache)
        longer = [length for length in _LONGER_CACHE_LENGTHS if length * position_bytes <= _MAX_CACHE_BYTES]
        return [*_CACHE_LENGTHS, *longer] if cache else []

    def _size_of(self, feed: Tensors) -> int:
        name, axis = self._axes[0]
        return feed[name].shape[axis]

    def _padded(self, feed: Tensors, gap: int, at_end: bool) -> Tensors:
        padded = dict(feed)
        for name, axis in self._axes:
            tensor = padded[name]
            shape = (*tensor.shape[:axis], gap, *tensor.shape[axis + 1 :])
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(gap)) * _NOISE
            filler = (
                noise.to(tensor) if tensor.is_floating_point() and name not in self._masks else tensor.new_zeros(shape)
            )
            padded[name] = torch.cat([tensor, filler] if at_end else [filler, tensor], axis)
        return padded

    def _beside_a_long_row(self, padded: Tensors, gap: int) -> Tensors:
        """Adds to the shortest call, padded, a neighbour that really has that length, and the positions to match."""
        shortest, widest = self._feeds[0], self._feeds[-1]
        long = dict(shortest)
        for name, axis in self._axes:
            size = long[name].shape[axis]
            long[name] = long[name].index_select(axis, torch.arange(size + gap, device=long[name].device) % size)
        growth = self._size_of(widest) - self._size_of(shortest)
        for name in self._names:
            is_whole = not (long[name].is_floating_point() or long[name].dtype == torch.bool)
            if is_whole and growth and widest[name].max() - shortest[name].max() == growth:
                long[name] = torch.where(long[name] == long[name].max(), long[name] + gap, long[name])
        return padded | {name: torch.cat([padded[name], long[name]]) for name in self._names}

    def _outputs_that_grow(
        self, feed: Tensors, padded: Tensors, gap: int, at_end: bool
    ) -> tuple[TensorAxis, ...] | None:
        """Returns the axes of the outputs that grow with the padding, or None if it changes more than their size."""
        try:
            expected, actual = self._run(feed), self._run(padded)
        except AttemptFailedError:
            return None
        if CHECKS_HOLD in actual and not actual[CHECKS_HOLD].all():
            return None
        grown = []
        for name, tensor in expected.items():
            actual[name] = actual[name][: len(tensor)]
            for axis, size in enumerate(tensor.shape):
                if actual[name].shape[axis] == size + gap:
                    actual[name] = actual[name].narrow(axis, 0 if at_end else gap, size)
                    grown.append((name, axis))
        return tuple(grown) if self._agree(expected, actual) else None


def _is_a_mask(tensors: Sequence[torch.Tensor]) -> bool:
    """Tells whether an input holds only zeros and ones, and usually a one in each row."""
    is_binary = all(((tensor == 0) | (tensor == 1)).all() for tensor in tensors)
    return is_binary and 2 * sum(map(has_an_empty_row, tensors)) < len(tensors)
