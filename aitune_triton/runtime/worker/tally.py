"""What the worker counts for Triton's metrics endpoint."""

import collections
import threading
import traceback

from ..values.named import Named
from ..values.refusal import RefusedError
from .users_code import is_users


class Metric(Named):
    """Each is a counter."""

    MODULE_CALLS = "aitune_module_calls_total"
    REFUSALS = "aitune_refusals_total"
    MERGED_CALLS = "aitune_merged_calls_total"
    PROMPT_TOKENS = "aitune_prompt_tokens_total"
    GUESSES = "aitune_guessed_tokens_total"
    LOST_WORKERS = "aitune_lost_workers_total"
    SEQUENCES = "aitune_sequences_total"


DESCRIPTIONS = {
    Metric.MODULE_CALLS: "Calls of tuned modules, by whether a graph or PyTorch answered",
    Metric.REFUSALS: "Refused requests, by what refused them",
    Metric.MERGED_CALLS: "Calls that served several requests, by their number rounded up to a power of two",
    Metric.PROMPT_TOKENS: "Tokens of prompts, by whether a graph computed them or the prefix cache had them",
    Metric.GUESSES: "Tokens that lookahead computed, and those of them that a step then used",
    Metric.LOST_WORKERS: "Worker processes that died or hung",
    Metric.SEQUENCES: "Sequences, by whether they started, ended, expired or were lost with a worker",
}

Series = tuple[Metric, tuple[tuple[str, str], ...]]


class Tally:
    """Counts since the last time that they were taken."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Series] = collections.Counter()
        self._lock = threading.Lock()

    def add(self, metric: Metric, amount: int = 1, **labels: str) -> None:
        with self._lock:
            self._counts[metric, tuple(labels.items())] += amount

    def add_merged_call(self, requests: int) -> None:
        self.add(Metric.MERGED_CALLS, requests=str(1 << (requests - 1).bit_length()))

    def add_refusal(self, error: RefusedError) -> None:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_unproven = type(error) is not RefusedError
        reason = "model" if is_users(frame.f_code.co_filename) else "no_graph" if is_unproven else "interface"
        self.add(Metric.REFUSALS, reason=reason)

    def take(self) -> dict[Series, int]:
        with self._lock:
            counts, self._counts = self._counts, collections.Counter()
        return dict(counts)
