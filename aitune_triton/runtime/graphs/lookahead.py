"""Computes a decode step together with the steps that would follow it, if their tokens are guessed right.

On a CPU a step waits for the weights to be read, so a few more positions cost little.
"""

import numpy as np
import torch

from ..specs import RESULTS_FROM, Chunking, Contract
from .finite import names_not_finite
from .guard import CHECKS_HOLD, Guard, extremes, input_name
from .kv_cache import fingerprint, names_by_shape, stack_of, with_room
from .tensors import Runner, Tensors

MAX_GUESSES = 5
"""With the step's own token, they are as many rows as a CPU's kernel multiplies in one pass over the weights."""

_FIRST_POSITION = torch.zeros(1, dtype=torch.int64)


def cached_positions(chunking: Chunking, step: Tensors) -> int:
    return step[chunking.cache[0][1]].shape[chunking.axis]


class StepsAhead:
    """The outputs of a step and of those guessed after it. `feed` is the call that gave them all."""

    def __init__(self, chunking: Chunking, feed: Tensors, outputs: Tensors) -> None:
        self._chunking = chunking
        self._tokens = {name: feed[name] for name in chunking.tokens}
        self._outputs = outputs
        self._start = cached_positions(chunking, feed)
        self._output_of = {name: output for output, name in chunking.cache}
        self._groups = names_by_shape(feed, self._output_of)
        self._last_answer: Tensors = {}
        self._fingerprints = [
            np.concatenate([fingerprint([feed[name] for name in names]), fingerprint(self._entries(names))])
            for names in self._groups
        ]

    def has(self, step: Tensors) -> bool:
        """Tells whether a step has the token that was guessed next, and the last answer's cache, unchanged."""
        length = cached_positions(self._chunking, step)
        place = slice(length - self._start, length - self._start + 1)
        if any(step[name] is not self._last_answer.get(output) for name, output in self._output_of.items()):
            return False
        if not all(torch.equal(step[name], tokens[:, place]) for name, tokens in self._tokens.items()):
            return False
        caches = [[step[name] for name in names] for names in self._groups]
        # A write through NumPy shows only in the values.
        pairs = zip(caches, self._fingerprints, strict=True)
        return all(stack_of(cache) and np.array_equal(fingerprint(cache), own[:length]) for cache, own in pairs)

    def answer(self, step: Tensors) -> Tensors:
        """Returns the outputs of the first step, or of one that it has."""
        place, made = cached_positions(self._chunking, step) - self._start, Tensors()
        for names in self._groups:
            entry = [tensor.narrow(-2, place, 1) for tensor in self._entries(names)]
            longer = with_room([[step[name] for name in names], entry])
            made.update(zip(map(self._output_of.__getitem__, names), longer, strict=True))
        self._last_answer = made
        results = {name: tensor for name, tensor in self._outputs.items() if name not in made}
        return made | {name: tensor.narrow(1, place, 1).clone() for name, tensor in results.items()}

    def _entries(self, names: list[str]) -> list[torch.Tensor]:
        return [self._outputs[self._output_of[name]] for name in names]


class LookaheadRunner:
    """Runs steps ahead, on the graph of a prompt's later chunks. A step has one row, and its masks hide nothing."""

    def __init__(self, chunking: Chunking, contract: Contract, runner: Runner) -> None:
        self.chunking = chunking
        self._guard = Guard(contract)
        self._runner = runner
        self._index_limits = [(input_name(contract.tensor_names[at]), limit) for at, limit in contract.index_limits]

    def feed_for(self, step: Tensors, guesses: Tensors) -> Tensors | None:
        """Adds guesses to a step's tokens. Returns None if the graph does not take them."""
        feed = step | {name: torch.cat([step[name], guesses[name]], 1) for name in self.chunking.tokens}
        length = cached_positions(self.chunking, step) + feed[self.chunking.tokens[0]].shape[1]
        feed |= {name: step[name].new_ones((1, length)) for name in self.chunking.masks}
        spans = [(*extremes(feed[name]), limit) for name, limit in self._index_limits]
        is_in_tables = all(least >= 0 and most < limit for least, most, limit in spans)
        return feed | {RESULTS_FROM: _FIRST_POSITION} if is_in_tables and self._guard.takes_feed(feed) else None

    def run(self, feed: Tensors) -> Tensors:
        """Returns a result and a cache entry for each position, or nothing if the graph does not give those."""
        outputs, count = self._runner(feed), feed[self.chunking.tokens[0]].shape[1]
        checks_hold = CHECKS_HOLD not in outputs or outputs.pop(CHECKS_HOLD).all()
        cache = {output for output, _ in self.chunking.cache}
        sizes = {tensor.shape[-2:-1] if name in cache else tensor.shape[1:2] for name, tensor in outputs.items()}
        return outputs if checks_hold and sizes == {(count,)} and not names_not_finite(outputs) else {}
