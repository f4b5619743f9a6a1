"""Splits waiting texts into groups of similar length, so that padding does not eat the gain of merging."""

from collections.abc import Sequence

from ..values.wire import Arrays, count_rows

_MEMORY = 0.99
_LEAST_CALLS = 8


class LengthGroups:
    """Learns from the calls made so far that one takes `fixed + rate * rows * longest text` seconds."""

    def __init__(self, text_inputs: Sequence[str]) -> None:
        self._text_inputs = text_inputs
        self._sums = [0.0] * 5

    def observe(self, request: Arrays, seconds: float) -> None:
        size = count_rows(request) * self._length(request)
        if self._sums[0] >= _LEAST_CALLS:  # One stall must not bend the line.
            seconds = min(seconds, 4 * self._sums[2] / self._sums[0] * max(1, size * self._sums[0] / self._sums[1]))
        terms = (1, size, seconds, size * size, size * seconds)
        self._sums = [total * _MEMORY + term for total, term in zip(self._sums, terms, strict=True)]

    def split(self, requests: Sequence[Arrays]) -> list[list[int]]:
        """The cheapest groups, as indices."""
        fixed = self._fixed_cost()
        if fixed is None:
            return [list(range(len(requests)))]
        lengths = [self._length(request) for request in requests]
        order = sorted(range(len(requests)), key=lengths.__getitem__)
        rows_before = [0]
        best: list[tuple[float, list[list[int]]]] = [(0, [])]
        for end, longest in enumerate(order, 1):
            rows_before.append(rows_before[-1] + count_rows(requests[longest]))
            cost, start = min(
                (best[start][0] + fixed + (rows_before[end] - rows_before[start]) * lengths[longest], start)
                for start in range(end)
            )
            best.append((cost, [*best[start][1], order[start:end]]))
        return best[-1][1]

    def _length(self, request: Arrays) -> int:
        return 1 + sum(max(map(len, request[name].flat), default=0) for name in self._text_inputs if name in request)

    def _fixed_cost(self) -> float | None:
        """In bytes of text that would take as long. None while length is not known to cost anything."""
        calls, sizes, seconds, squares, products = self._sums
        variance, covariance = calls * squares - sizes * sizes, calls * products - sizes * seconds
        if calls < _LEAST_CALLS or variance <= 1e-6 * calls * squares or covariance <= 0:
            return None
        mean_size = sizes / calls
        # The floor keeps noise from ending all merging, after which nothing would correct it.
        return max(seconds / calls * variance / covariance - mean_size, mean_size / 8)
