"""Guesses a text's next tokens: where its last few occurred before, it may go on as it did there."""

import numpy as np
import torch

from ..graphs.tensors import Tensors, as_numpy

_MATCHED_TOKENS = 3
_MAX_MISSES = 3
"""After so many wrong guesses in a row, guesses are withheld until one of them would have been right."""


class Guesser:
    """Follows one text. It has an input of one row for each kind of token, such as ids and their positions."""

    def __init__(self, prompt: Tensors) -> None:
        self._dtypes = {name: tensor.dtype for name, tensor in prompt.items()}
        self._text = np.array([as_numpy(tensor)[0] for tensor in prompt.values()], np.int64)
        self._counts_on = (np.diff(self._text) == 1).all(1)
        """Which inputs are positions."""
        self._guesses = self._text[:, :0]
        self._misses = 0

    def guess_after(self, step: Tensors, count: int) -> Tensors | None:
        """Adds a step's token to the text. Returns `count` tokens that may follow, or None without a good guess."""
        token = np.array([[step[name].item()] for name in self._dtypes], np.int64)
        if self._guesses.size:
            self._misses = 0 if np.array_equal(token, self._guesses[:, :1]) else self._misses + 1
        text = self._text = np.concatenate([self._text, token], 1)
        self._guesses = text[:, :0]
        if (start := self._end_of_last_match()) is None:
            return None
        ahead = np.arange(count)
        repeated = text[:, start + ahead % (text.shape[1] - start)]
        self._guesses = np.where(self._counts_on[:, None], token + 1 + ahead, repeated)
        if self._misses >= _MAX_MISSES:
            return None
        rows = zip(self._dtypes.items(), self._guesses, strict=True)
        return {name: torch.tensor(row[None], dtype=dtype) for (name, dtype), row in rows}

    def _end_of_last_match(self) -> int | None:
        """Returns the position after the latest earlier place that has the text's last tokens."""
        ids = self._text[~self._counts_on]
        if ids.shape[1] <= _MATCHED_TOKENS:
            return None
        is_match = np.ones(ids.shape[1] - _MATCHED_TOKENS, bool)
        for offset in range(-_MATCHED_TOKENS, 0):
            is_match &= (ids[:, _MATCHED_TOKENS + offset : offset] == ids[:, offset, None]).all(0)
        return int(is_match.nonzero()[0][-1]) + _MATCHED_TOKENS if is_match.any() else None
