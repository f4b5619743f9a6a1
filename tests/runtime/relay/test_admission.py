"""Which requests are accepted, in simulated time."""

import collections

import numpy as np
import pytest

from aitune_triton.runtime.relay.admission import Admission, why_too_much_text
from aitune_triton.runtime.specs import Field, Kind

SLOTS = 16


def simulate(admission, service_seconds, arrivals):
    """One server works through the queue. Returns each request's latency, or None if it was refused."""
    waiting, latencies, free_at = collections.deque(), {}, 0.0
    for now in [*arrivals, 1e9]:
        while waiting and (done := max(free_at, waiting[0]) + service_seconds) <= now:
            arrival, free_at = waiting.popleft(), done
            latencies[arrival] = done - arrival
            admission.leave(0, done, was_served=True)
        while len(waiting) > SLOTS and admission.has_waited_too_long(waiting[SLOTS], now):
            del waiting[SLOTS]
            admission.leave(0, now, was_served=False)
        if admission.why_refused(0, now) is None:
            admission.enter(0, now)
            waiting.append(now)
    return [latencies.get(arrival) for arrival in arrivals]


@pytest.mark.parametrize("service_seconds", [0.003, 0.02, 0.1])
def test_at_three_times_capacity_most_of_it_is_answered_in_time_and_recovery_is_quick(service_seconds):
    overload = np.arange(0, 10, service_seconds / 3).tolist()
    *latencies, afterwards = simulate(Admission(SLOTS, None), service_seconds, [*overload, 13.0])
    in_time = sum(latency is not None and latency <= 2 for latency in latencies)
    assert in_time >= 0.9 * 10 / service_seconds
    assert afterwards == pytest.approx(service_seconds)


def test_a_burst_that_is_soon_answered_is_accepted():
    assert None not in simulate(Admission(SLOTS, None), 0.003, np.linspace(0, 0.01, 200).tolist())


def test_a_slow_model_still_accepts_as_many_as_it_has_slots():
    latencies = simulate(Admission(SLOTS, None), 30, list(range(20)))
    assert [latency is not None for latency in latencies] == [True] * SLOTS + [False] * 4


@pytest.mark.parametrize(("max_queue", "accepted"), [(30, 38), (0, 100)])
def test_a_given_bound_replaces_the_one_on_time(max_queue, accepted):
    latencies = simulate(Admission(SLOTS, max_queue), 1000, list(range(100)))
    assert sum(latency is not None for latency in latencies) == accepted


def test_the_bytes_that_wait_are_bounded():
    admission = Admission(SLOTS, 0)
    admission.enter(600 << 20, 0)
    assert admission.why_refused(100 << 20, 0) is None
    assert "1024 MiB" in admission.why_refused(500 << 20, 0)


@pytest.mark.parametrize(
    ("rows", "words"),
    [([b"a" * 8000] * 1000, None), ([b"a" * 100_000] * 1000, "8 MiB"), ([b"a" * 100_000] + [b"a"] * 999, "padded")],
)
def test_text_that_would_take_gigabytes_to_tokenise_is_refused(rows, words):
    reason = why_too_much_text({"t": np.array(rows, object)}, [Field("t", "bytes", (-1,), kind=Kind.TEXT_ROWS)])
    assert reason is None if words is None else words in reason and "'t'" in reason
