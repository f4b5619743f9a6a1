"""Requests in flight together: each gets the answer that it would get alone from a newly loaded model."""

import decimal
import functools
import os
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from aitune_triton import RefusedError
from aitune_triton.runtime.values.messages import CANCELLED, Fault
from aitune_triton.runtime.worker.users_caches import lru_cache
from tests.support.clients import wait_until
from tests.support.worker import Doubling, cancel, checkpoint, double, working


def echo(model, word):
    return [str(double(int(word[0])).item())]


def test_calls_of_a_module_that_runs_once_a_request_are_batched_and_a_bad_one_fails_alone(monkeypatch):
    monkeypatch.setattr("aitune_triton.runtime.worker.scheduler.GATHER_SECONDS", 60)
    with working(echo) as worker:
        assert worker.ask("1", "2", "3") == ["2", "4", "6"]
        assert worker.graph.rows == [3]
        good, bad, other = worker.ask("1", "-1", "3")
        assert (good, bad.message, other) == ("2", "ValueError: negative", "6")


def test_under_load_calls_run_in_lanes_and_a_bad_one_there_gets_its_own_error(monkeypatch):
    monkeypatch.setattr("aitune_triton.runtime.worker.scheduler.GATHER_SECONDS", 60)
    with working(echo, cores=2) as worker:
        bad, *good = worker.ask("-1", *"12345")
        assert (bad.message, good) == ("ValueError: negative", ["2", "4", "6", "8", "10"])
        assert worker.graph.rows_in_lanes[0] == 2


def test_after_a_failed_batch_no_request_is_charged_the_time_of_the_others(monkeypatch):
    run_graph = Doubling.__call__
    monkeypatch.setattr(Doubling, "__call__", lambda *given: time.sleep(0.25) or run_graph(*given))
    monkeypatch.setattr("aitune_triton.runtime.worker.scheduler.GATHER_SECONDS", 60)

    def run(model, word):
        answer = echo(model, word)
        checkpoint()
        return answer

    with working(run, time_limit=1.9) as worker:  # The batch and its eight calls take 2.25 s together.
        bad, *good = worker.ask("-1", *"1234567")
        assert (bad.message, good) == ("ValueError: negative", ["2", "4", "6", "8", "10", "12", "14"])
        assert worker.graph.rows == [8, *[1] * 8]


def test_a_requests_code_may_use_every_core_in_each_of_its_turns():
    def run(model, word):
        before = os.sched_getaffinity(0)
        double(1)
        with ThreadPoolExecutor(1) as pool:
            in_a_helper = pool.submit(lambda: (double(1), os.sched_getaffinity(0))[1]).result()
        return [str(sorted(before & in_a_helper & os.sched_getaffinity(0)))]

    with working(run) as worker:
        for _ in range(3):  # The first threads are used up by then.
            assert worker.ask(*"123456") == [str(sorted(os.sched_getaffinity(0)))] * 6


def test_a_check_sees_only_its_own_request():
    def run(model, word):
        if not any(map(int, word)):
            raise RefusedError("all zero")
        return echo(model, word)

    with working(run) as worker:
        first, refusal, last = worker.ask("1", "0", "2")
    assert (first, refusal.fault, last) == ("2", Fault.REFUSED, "4")


class Settings:
    user = "nobody"


@functools.cache
def cached_settings():
    return Settings()


@lru_cache(maxsize=2)
def bounded_settings():
    return Settings()


def default_box(box={"user": "nobody"}):  # noqa: B006 (the mistake that is tested)
    return box


LOCAL = threading.local()
PLACES = {
    "an attribute": lambda model: vars(model),
    "a global": lambda _: globals(),
    "a cached object": lambda _: vars(cached_settings()),
    "an object in a bounded cache": lambda _: vars(bounded_settings()),
    "a mutable default": lambda _: default_box(),
    "the environment": lambda _: os.environ,
    "a thread's own variable": lambda _: vars(LOCAL),
}


@pytest.mark.parametrize("max_in_flight", [1, 8])
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_value_that_one_request_sets_reaches_no_other(place, max_in_flight):
    def run(model, word):
        found = place(model).get("user", "nobody")
        if word != ["guest"]:
            place(model)["user"] = word[0]
        double(1), double(1)
        return [f"{found} {place(model).get('user', 'nobody')}"]

    with working(run, SimpleNamespace(), max_in_flight=max_in_flight) as worker:
        assert worker.ask("north") == ["nobody north"], "the first request is like any other"
        assert worker.ask("east", "guest", "west") == ["nobody east", "nobody nobody", "nobody west"]


@pytest.mark.parametrize("max_in_flight", [1, 8])
def test_each_request_starts_from_the_context_that_loading_left(max_in_flight):
    def run(model, word):
        third = decimal.Decimal(1) / 3
        decimal.getcontext().prec = 5
        return [str(third)]

    with decimal.localcontext(decimal.Context(prec=2)), working(run, max_in_flight=max_in_flight) as worker:
        assert worker.ask("a", "b") == ["0.33", "0.33"]


def test_a_write_into_a_buffer_is_the_requests_own_also_as_the_input_of_a_graph():
    def run(model, word):
        model.buffer += int(word[0])
        return [f"{double(model.buffer).item()} {model.buffer.item()}"]

    with working(run, SimpleNamespace(buffer=torch.ones(1, dtype=torch.int64))) as worker:
        assert worker.ask("1", "0", "3") == ["4 2", "2 1", "8 4"]


def test_a_write_into_a_large_weight_lets_nothing_else_run_and_asks_for_a_new_worker():
    @torch.no_grad()
    def run(model, word):
        model.weight += int(word[0])
        return [str(double(1).item() + model.weight.sum().item())]

    with working(run, SimpleNamespace(weight=torch.nn.Parameter(torch.zeros(5000)))) as worker:
        with worker.paused():
            writer, other = worker.send("1"), worker.send("0")
        assert writer.result(60) == "5002.0"
        assert worker.is_to_be_replaced.wait(60)
        assert not other.done()


def test_a_request_keeps_the_turn_while_it_holds_a_lock():
    def run(model, word):
        with model.lock:
            return echo(model, word)

    with working(run, SimpleNamespace(lock=threading.Lock())) as worker:
        assert worker.ask("1", "2", "3") == ["2", "4", "6"]


def draw_numbers(model, word):
    first = torch.rand(1).item()
    double(1)
    return [f"{first} {torch.rand(1).item()} {random.random()}" if word == ["a"] else str(model.own.random())]


def test_each_request_draws_its_own_numbers_though_no_sample_drew_any():
    with working(draw_numbers, SimpleNamespace(own=random.Random())) as worker:
        assert len(set(worker.ask("own", "own"))) == 2
        assert len(set(worker.ask("a", "a", "a"))) == 3
        alone = worker.send("a", seed=7).result(60)
        with worker.paused():
            seeded = [worker.send("a", seed=seed) for seed in (7, 8, 7)]
        assert [answer.result(60) == alone for answer in seeded] == [True, False, True]


def endless(model, word):
    while word == ["graph"]:
        double(1)
    while word == ["pytorch"]:
        checkpoint()
    return ["done"]


@pytest.mark.parametrize("loop", ["graph", "pytorch"])
def test_a_runaway_request_holds_up_no_other_and_stops_at_its_time_limit(loop):
    with working(endless, time_limit=1) as worker:
        runaway = worker.send(loop)
        assert worker.send("short").result(60) == "done"
        assert not runaway.done()
        assert "time limit of 1 s" in runaway.result(60).message


def test_waiting_does_not_count_towards_the_time_limit():
    def run(model, word):
        time.sleep(0.1)
        return echo(model, word)

    with working(run, time_limit=0.7, max_in_flight=1) as worker:
        assert worker.ask(*"1" * 10) == ["2"] * 10


def test_a_cancelled_request_stops_even_if_its_code_catches_everything():
    def run(model, word):
        try:
            return endless(model, word)
        except BaseException:
            return ["a fallback"]

    with working(run) as worker:
        answer = worker.send("graph")
        wait_until(lambda: worker.graph.rows)
        worker.turns.cancel(answer.slot, CANCELLED)
        assert answer.result(60) == CANCELLED


def stream_from_a_thread(model, word):
    made = queue.Queue()

    def produce():
        for number in range(3):
            model.last = double(number if word != ["bad"] else -number).item()
            made.put(f"{word[0]} {model.last}")
        made.put(None)

    threading.Thread(target=produce).start()
    while (text := made.get()) is not None:
        yield [text]


def responses_of(answer):
    answer.result(60)
    return [answer.responses.get() for _ in range(answer.responses.qsize())]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_streams_with_threads_take_turns_and_a_thread_that_fails_ends_its_own():
    with working(stream_from_a_thread, SimpleNamespace(), streams=True) as worker:
        with worker.paused():
            answers = [worker.send(word) for word in ("a", "bad", "b")]
        assert list(map(responses_of, answers)) == [["a 0", "a 2", "a 4"], ["bad 0"], ["b 0", "b 2", "b 4"]]
        assert answers[1].result().message == "ValueError: negative"
        assert max(worker.graph.rows) > 1


def test_a_stream_that_calls_no_graph_passes_the_turn_and_may_outlast_the_time_limit():
    def run(model, word):
        for _ in range(int(word[0])):
            time.sleep(0.02)
            yield word

    with working(run, time_limit=0.8, streams=True) as worker:
        long = worker.send("60")
        assert responses_of(worker.send("1")) == ["1"]
        assert not long.done()
        assert (long.result(60), len(responses_of(long))) == (None, 60)


def count_rows(model, word):
    if "bad" in word:
        raise KeyError("bad")
    return [f"{row} of {len(word)}" for row in word]


def test_batch_requests_calls_the_code_once_and_after_an_error_once_for_each():
    with working(count_rows, batch_requests=True) as worker:
        assert worker.ask("a", "b", "c") == ["a of 3", "b of 3", "c of 3"]
        first, bad, last = worker.ask("a", "bad", "c")
        assert (first, bad.message, last) == ("a of 1", "KeyError: 'bad'", "c of 1")


def test_cancelling_one_of_some_merged_requests_leaves_the_others():
    def run(model, word):
        if len(word) > 1:
            cancel(slot=0)
            double(1)
        return count_rows(model, word)

    with working(run, batch_requests=True) as worker:
        cancelled, bad, last = worker.ask("a", "bad", "c")
    assert (cancelled, bad.fault, last) == (CANCELLED, Fault.FAILED, "c of 1")
