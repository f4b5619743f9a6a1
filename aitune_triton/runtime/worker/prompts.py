"""Runs a long prompt in chunks, between other requests' calls, and skips the start that the prefix cache has."""

import itertools
import time
from collections.abc import Callable

from ..graphs.chunks import ChunkRunner
from ..graphs.tensors import Runner, Tensors
from ..specs import MAX_WHOLE_PROMPT, Chunking
from ..state.frozen import FrozenState
from ..values.refusal import RefusedError
from ..values.wire import CACHE_SALT
from .cache_budget import BUDGET_VARIABLE, CacheBudget
from .prefix_cache import BLOCK_POSITIONS, PrefixCache, block_keys
from .tally import Metric, Tally
from .turns import Turns

_CHUNK_SECONDS = 0.25
"""A stream beside a prompt waits this long between its steps. Shorter chunks would read the weights too often."""
_TIMES_AS_LONG_ALONE = 2
"""Each chunk also reads the whole cache. With no other request there, only one that arrives meanwhile has to wait."""
_FIRST_CHUNK, _MAX_CHUNK = 128, 2048
_MIN_REST = 2
"""A trace for several positions does not hold for a single one."""


class Prompts:
    """Runs the prompts of all of a worker's graphs, which share one prefix cache."""

    def __init__(self, turns: Turns, budget: CacheBudget, tally: Tally) -> None:
        self._turns = turns
        self._max_cache_bytes = budget.requests
        self._prefixes = PrefixCache(budget.prefixes)
        self._tally = tally
        self._graph_numbers = itertools.count()

    def make_runner(
        self, chunks: ChunkRunner, whole: Callable[[Tensors, int], Tensors], later_state: FrozenState | None
    ) -> Runner:
        """Returns the runner for a graph that starts prompts.

        `whole` runs a call as it is, given the bytes of its cache. `later_state` is what the graph of the later chunks
        has frozen, if that is more than the proxy has checked.
        """
        # A graph is used in one state of its module only, so its number stands for that state in a prefix's key.
        graph, pace = next(self._graph_numbers), _Pace(lambda: self._turns.has_company)
        for source in ("graph", "prefix_cache"):
            self._count(source, 0)

        def run(feed: Tensors) -> Tensors:
            cache_bytes = self._checked_cache_bytes(chunks.chunking, feed)
            if _may_be_cut(chunks.chunking, feed) and not (later_state and later_state.has_changed()):
                prompt = _Prompt(chunks, self._prefixes, self._keys_of(graph, chunks.chunking, feed), pace, self._count)
                while not prompt.is_over:
                    outputs = self._turns.call(prompt.advance, feed, cache_bytes=cache_bytes, is_chunk=True)
                if outputs:
                    return outputs
            self._count("graph", feed[chunks.chunking.tokens[0]].numel())
            return whole(feed, cache_bytes)

        return run

    def _checked_cache_bytes(self, chunking: Chunking, feed: Tensors) -> int:
        tokens = feed[chunking.tokens[0]].numel()
        if (cache_bytes := tokens * chunking.position_bytes) > self._max_cache_bytes:
            raise RefusedError(
                f"the prompt has {tokens} tokens, and the memory for caches holds "
                f"{self._max_cache_bytes // chunking.position_bytes}; the server's {BUDGET_VARIABLE} sets that memory"
            )
        return cache_bytes

    def _keys_of(self, graph: int, chunking: Chunking, feed: Tensors) -> list[bytes]:
        task = self._turns.raise_if_stopped()
        if task is None or not self._prefixes.max_bytes:
            return []
        salts = [request.parameters.get(CACHE_SALT) for request in task.requests]
        by_position = {name: feed[name] for name in (*chunking.tokens, *chunking.masks)}
        whole = {name: tensor for name, tensor in feed.items() if name not in by_position}
        return block_keys((graph, salts), whole, by_position)

    def _count(self, source: str, tokens: int) -> None:
        self._tally.add(Metric.PROMPT_TOKENS, tokens, source=source)


def _may_be_cut(chunking: Chunking, feed: Tensors) -> bool:
    if not MAX_WHOLE_PROMPT < feed[chunking.tokens[0]].shape[1] <= chunking.most:
        return False
    # What attention gives at a position that padding hides may depend on all the others.
    return all((feed[name] == 1).all() for name in chunking.masks)


class _Pace:
    """Learns from the last chunk how many positions the next should have."""

    def __init__(self, has_company: Callable[[], bool]) -> None:
        self._has_company = has_company
        self._tokens = _FIRST_CHUNK

    def end_of_chunk(self, start: int, length: int, rows: int) -> int:
        # Requests that are sent together may not all have arrived by the first chunk.
        tokens = self._tokens * (_TIMES_AS_LONG_ALONE if start and not self._has_company() else 1)
        size = max(min(tokens, _MAX_CHUNK) // rows // BLOCK_POSITIONS, 1) * BLOCK_POSITIONS
        is_last = length - start <= size + BLOCK_POSITIONS  # A small rest is not worth a call.
        return length if is_last else start + size

    def observe(self, tokens: int, seconds: float) -> None:
        if 2 * tokens >= self._tokens or seconds > _CHUNK_SECONDS:  # A short one's time is mostly fixed cost.
            self._tokens = min(round(tokens * _CHUNK_SECONDS / seconds) + BLOCK_POSITIONS // 2, _MAX_CHUNK)


class _Prompt:
    """One prompt on its way. `keys` are those of its blocks."""

    def __init__(
        self,
        chunks: ChunkRunner,
        prefixes: PrefixCache,
        keys: list[bytes],
        pace: _Pace,
        count: Callable[[str, int], None],
    ) -> None:
        self._chunks = chunks
        self._prefixes = prefixes
        self._keys = keys
        self._pace = pace
        self._count = count
        self._done = 0
        """The positions in its cache. Until the last chunk, they are whole blocks."""
        self._cache: Tensors = {}
        self.is_over = False

    def advance(self, feed: Tensors) -> Tensors:
        """Runs the next chunk and returns its outputs, or none if a guard objects.

        It looks for a prefix each time, so that prompts which come together share the work on their common start.
        """
        tokens = feed[self._chunks.chunking.tokens[0]]
        rows, length = tokens.shape
        blocks = self._prefixes.find(self._keys[: (length - _MIN_REST) // BLOCK_POSITIONS])
        if (known := len(blocks) * BLOCK_POSITIONS) > self._done:
            self._count("prefix_cache", rows * (known - self._done))
            further = blocks[self._done // BLOCK_POSITIONS :]
            self._done, self._cache = known, self._chunks.join(self._cache, further, length, tokens.device)
        start, end, started_at = self._done, self._pace.end_of_chunk(self._done, length, rows), time.perf_counter()
        outputs = self._chunks.run(feed, start, end, self._cache)
        self.is_over = outputs is None or end == length
        if outputs is None:
            return {}
        self._pace.observe(rows * (end - start), time.perf_counter() - started_at)
        self._count("graph", rows * (end - start))
        self._done, self._cache = end, self._chunks.cache_in(outputs)
        self._prefixes.keep(self._keys[: end // BLOCK_POSITIONS], self._cache, self._chunks.chunking.axis)
        if not (start or self.is_over):
            self._cache = self._chunks.join(self._cache, [], length, tokens.device)
        return outputs
