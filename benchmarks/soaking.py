"""Keeps a server under load, and shows its memory meanwhile."""

import collections
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.memory import total_megabytes


def soak(server, clients, minutes, outcome_of_one):
    """Counts the outcomes. `outcome_of_one` is given a client's own random generator."""
    end = time.monotonic() + 60 * minutes

    def ask_until_the_end(seed):
        draw, outcomes = random.Random(seed), collections.Counter()
        while time.monotonic() < end:
            outcomes[outcome_of_one(draw)] += 1
        return outcomes

    with ThreadPoolExecutor(clients) as pool:
        counts = pool.map(ask_until_the_end, range(clients))
        for minute in range(1, minutes + 1):
            time.sleep(60)
            print(f"minute {minute}: {total_megabytes(server.process_id):.0f} MB", flush=True)
        outcomes = sum(counts, collections.Counter())
    print(dict(outcomes))
    return outcomes
