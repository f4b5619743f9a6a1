"""Guesses a text's next tokens: where its last few occurred before, it may go on as it did there."""

import numpy as np
import torch

from ..graphs.tensors import Tensors, as_numpy
from ..values.wire import Array

_MATCHED_TOKENS = 3
_COUNTED_TOKENS = 6
"""An input that has counted up for so many tokens is taken to hold positions."""
_MAX_MISSES = 3
"""After so many wrong guesses in a row, guesses are withheld until one of them would have been right."""


class Guesser:
    """Follows one text. It has an input of one row for each kind of token, such as ids and their positions."""

    def __init__(self, prompt: Tensors) -> None:
        self._dtypes = {name: tensor.dtype for name, tensor in prompt.items()}
        self._text = np.array([as_numpy(tensor)[0] for tensor in prompt.values()], np.int64)
        self._later_tokens: list[list[float]] = []
        self._next_guess: Array | None = None
        self._misses = 0

    def follow(self, step: Tensors) -> None:
        """Adds a step's token to the text."""
        self._later_tokens.append([step[name].item() for name in self._dtypes])
        if (guessed := self._next_guess) is not None:
            self._misses = 0 if self._later_tokens[-1] == guessed.tolist() else self._misses + 1
        self._next_guess = None

    def guess(self, count: int) -> Tensors | None:
        """Returns `count` tokens that may come after the step just followed, or None without a good guess."""
        self._text = text = np.concatenate([self._text, np.array(self._later_tokens, np.int64).T], 1)
        self._later_tokens.clear()
        are_positions = (np.diff(text[:, -_COUNTED_TOKENS:]) == 1).all(1)
        if (start := _end_of_last_match(text[~are_positions])) is None:
            return None
        ahead = np.arange(count)
        repeated = text[:, start + ahead % (text.shape[1] - start)]
        guesses = np.where(are_positions[:, None], text[:, -1:] + 1 + ahead, repeated)
        self._next_guess = guesses[:, 0]
        if self._misses >= _MAX_MISSES:
            return None
        rows = zip(self._dtypes.items(), guesses, strict=True)
        return {name: torch.tensor(row[None], dtype=dtype) for (name, dtype), row in rows}


def _end_of_last_match(ids: Array) -> int | None:
    """Returns the position after the latest earlier place that has a text's last tokens."""
    if not len(ids) or ids.shape[1] <= _MATCHED_TOKENS:
        return None
    is_match = np.ones(ids.shape[1] - _MATCHED_TOKENS, bool)
    for offset in range(-_MATCHED_TOKENS, 0):
        is_match &= (ids[:, _MATCHED_TOKENS + offset : offset] == ids[:, offset, None]).all(0)
    return int(is_match.nonzero()[0][-1]) + _MATCHED_TOKENS if is_match.any() else None
