"""Groups calls of similar length, so that padding does not eat the gain of batching."""

from collections.abc import Sequence

_MEMORY = 0.99
_MIN_CALLS = 8
_MAX_PADDING = 3
"""A padded group may be this many times the size of its calls, whatever their timings say. That bounds its memory."""


class BatchCosts:
    """Learns from the calls made so far that one takes `fixed + rate * rows * width` seconds."""

    def __init__(self) -> None:
        self._sums = [0.0] * 5

    def observe(self, size: int, seconds: float) -> None:
        calls, sizes, total_seconds, _, _ = self._sums
        if calls >= _MIN_CALLS:  # One stall must not bend the line.
            seconds = min(seconds, 4 * total_seconds / calls * max(1, size * calls / sizes))
        terms = (1, size, seconds, size * size, size * seconds)
        self._sums = [total * _MEMORY + term for total, term in zip(self._sums, terms, strict=True)]

    def cheapest_groups(self, shapes: Sequence[tuple[int, int]], max_rows: int) -> list[list[int]]:
        """Splits calls, given by their rows and width, into the groups that take least time. Returns their places."""
        if len({width for _, width in shapes}) == 1 and sum(rows for rows, _ in shapes) <= max_rows:
            return [list(range(len(shapes)))]  # Nothing is padded, and the search below grows by the square.
        order = sorted(range(len(shapes)), key=lambda place: shapes[place][1])
        fixed = self._fixed_cost() or sum(rows * width for rows, width in shapes) * _MAX_PADDING
        # For the first n calls: their least cost, and where their last group starts.
        best: list[tuple[float, int]] = [(0, 0)]
        for end, widest in enumerate(order, 1):
            choices, rows, own_size = list[tuple[float, int]](), 0, 0
            for start in reversed(range(end)):
                more, width = shapes[order[start]]
                rows, own_size = rows + more, own_size + more * width
                size = rows * shapes[widest][1]
                if choices and (rows > max_rows or size > _MAX_PADDING * own_size):
                    break
                choices.append((best[start][0] + fixed + size, start))
            best.append(min(choices))
        groups, end = [], len(order)
        while end:
            groups.append(order[best[end][1] : end])
            end = best[end][1]
        return groups

    def predicted_seconds(self, size: int) -> float | None:
        """Returns None while size seems to cost nothing."""
        if (fixed := self._fixed_cost()) is None:
            return None
        calls, sizes, seconds, _, _ = self._sums
        return (fixed + size) * seconds / (fixed * calls + sizes)

    def _fixed_cost(self) -> float | None:
        """Returns the size that would take as long as the fixed part, or None while size seems to cost nothing."""
        calls, sizes, seconds, squares, products = self._sums
        variance, covariance = calls * squares - sizes * sizes, calls * products - sizes * seconds
        if calls < _MIN_CALLS or variance <= 1e-6 * calls * squares or covariance <= 0:
            return None
        mean_size = sizes / calls
        # The floor keeps noise from ending all batching, after which nothing would correct it.
        return max(seconds / calls * variance / covariance - mean_size, mean_size / 8)
