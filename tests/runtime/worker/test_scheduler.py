"""The scheduler's decisions, with no thread, model or clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aitune_triton.runtime.worker.scheduler import (
    GATHER_SECONDS,
    LANE_PAUSE_SECONDS,
    LONG_CALL_SECONDS,
    STEP_PATIENCE_SECONDS,
    Call,
    Scheduler,
    State,
    Task,
)


class UpTo:
    """Batches up to a number of calls, and on one core up to `in_a_lane`."""

    def __init__(self, count, in_a_lane=0):
        self.count, self.in_a_lane = count, in_a_lane

    def fits_a_lane(self, feeds):
        return len(feeds) <= self.in_a_lane

    def choose(self, feeds):
        return list(range(min(len(feeds), self.count))), len(feeds) >= self.count


GRAPH = UpTo(4)


def submitted(scheduler, count):
    tasks = [Task() for _ in range(count)]
    for task in tasks:
        scheduler.submit(task)
    return tasks


def next_turn(scheduler, now=0):
    if task := scheduler.next_in_line(now):
        scheduler.give_turn(task)
    return task


def call_graph(scheduler, task, now=0, grouping=GRAPH, key=None):
    task.calls[:] = [Call(task, grouping, key, made_at=now)]
    scheduler.end_turn(task)


def tasks_of(batch):
    return [call.task for call in batch.calls]


def test_a_task_goes_through_its_states():
    scheduler = Scheduler(8)
    (task,) = submitted(scheduler, 1)
    states = [task.state]
    for step in (
        lambda: next_turn(scheduler),
        lambda: call_graph(scheduler, task),
        lambda: scheduler.finish_batch(scheduler.start_batch(0), 0),
        lambda: next_turn(scheduler),
        lambda: scheduler.finish(task),
    ):
        step()
        states.append(task.state)
    assert [state.name for state in states] == ["QUEUED", "RUNNING", "WAITING", "READY", "RUNNING", "DONE"]


def test_a_call_waits_for_those_of_the_tasks_that_run_but_not_for_long():
    scheduler = Scheduler(8)
    first, second, _ = submitted(scheduler, 3)
    for _ in range(2):
        call_graph(scheduler, next_turn(scheduler))
    next_turn(scheduler)
    assert scheduler.start_batch(GATHER_SECONDS / 2) is None
    assert tasks_of(scheduler.start_batch(GATHER_SECONDS)) == [first, second]


def test_a_full_batch_starts_at_once():
    scheduler = Scheduler(8)
    tasks = submitted(scheduler, 5)
    for _ in range(4):
        call_graph(scheduler, next_turn(scheduler))
    next_turn(scheduler)
    assert tasks_of(scheduler.start_batch(0)) == tasks[:4]


def test_only_calls_of_one_graph_and_key_are_batched_and_the_oldest_goes_first():
    scheduler = Scheduler(8)
    tasks = submitted(scheduler, 4)
    for now, (grouping, key) in enumerate([(GRAPH, "a"), (GRAPH, "b"), (UpTo(4), "a"), (GRAPH, "a")]):
        call_graph(scheduler, next_turn(scheduler), now, grouping, key)
    batches = []
    while batch := scheduler.start_batch(9):
        batches.append(tasks_of(batch))
        scheduler.finish_batch(batch, 9)
    assert batches == [[tasks[0], tasks[3]], [tasks[1]], [tasks[2]]]


def test_others_run_beside_a_long_call():
    scheduler = Scheduler(8)
    _, short = submitted(scheduler, 2)
    call_graph(scheduler, next_turn(scheduler))
    assert scheduler.start_batch(0)
    call_graph(scheduler, next_turn(scheduler))
    assert scheduler.start_batch(LONG_CALL_SECONDS / 2) is None
    assert tasks_of(scheduler.start_batch(LONG_CALL_SECONDS)) == [short]


def test_an_overdue_step_waits_for_one_chunk_only_and_does_not_run_beside_it():
    scheduler = Scheduler(8)
    tasks = submitted(scheduler, 4)
    for now, task in enumerate(tasks):
        call_graph(scheduler, next_turn(scheduler), now, grouping=None)
        task.calls[0].is_chunk = now < 3
    order = []
    while batch := scheduler.start_batch(9):
        order += tasks_of(batch)
        assert not batch.is_chunk or scheduler.start_batch(9 + 2 * LONG_CALL_SECONDS) is None
        scheduler.finish_batch(batch, 9)
    assert order == [tasks[0], tasks[3], tasks[1], tasks[2]]


@pytest.mark.parametrize(("share", "place_of_step"), [(0.3, 3), (0.4, 2), (0.6, 1)])
def test_a_step_waits_for_as_many_older_chunks_as_end_within_its_patience(share, place_of_step):
    scheduler = Scheduler(8)
    tasks = submitted(scheduler, 4)
    for place, task in enumerate(tasks):
        call_graph(scheduler, next_turn(scheduler), place / 1000, grouping=None)
        task.calls[0].is_chunk = place < 3
    order, now = [], 0
    while batch := scheduler.start_batch(now):
        order += tasks_of(batch)
        scheduler.finish_batch(batch, now := now + share * STEP_PATIENCE_SECONDS)
    assert order.index(tasks[3]) == place_of_step


def test_tasks_that_are_always_ready_do_not_keep_a_new_one_from_beginning():
    scheduler = Scheduler(8)
    submitted(scheduler, 2)
    order = []
    for turn in range(9):
        if turn == 4:
            (late,) = submitted(scheduler, 1)
        order.append(task := next_turn(scheduler))
        scheduler.end_turn(task)
        scheduler.make_ready(task)
    assert order.index(late) <= 6


def test_no_task_begins_past_the_limits_on_number_and_memory():
    scheduler = Scheduler(2, max_held_bytes=100)
    first, second, third = submitted(scheduler, 3)
    call_graph(scheduler, next_turn(scheduler))
    first.held_bytes = 100
    assert next_turn(scheduler) is None
    first.held_bytes = 0
    call_graph(scheduler, next_turn(scheduler))
    assert (second.state, next_turn(scheduler), third.state) == (State.WAITING, None, State.QUEUED)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_every_task_ends_and_one_has_the_turn_at_a_time(steps, draw):
    scheduler, now = Scheduler(3), 0.0
    left = dict(zip(submitted(scheduler, len(steps)), steps, strict=True))
    for _ in range(2000):
        now += draw.choice([0.001, 0.1])
        next_turn(scheduler, now)
        scheduler.start_batch(now)
        assert sum(task.state is State.RUNNING for task in left) <= 1
        assert len(scheduler.in_flight) <= 3
        task = scheduler.running
        if scheduler.batches and (task is None or draw.random() < 0.5):
            scheduler.finish_batch(draw.choice(scheduler.batches), now)
        elif task and left[task]:
            left[task] -= 1
            call_graph(scheduler, task, now, key=draw.randrange(2))
        elif task:
            scheduler.finish(task)
        elif not scheduler.in_flight:
            break
    assert {task.state for task in left} == {State.DONE}


def all_waiting(count, grouping, cores=2):
    scheduler = Scheduler(16, cores=cores)
    for task in submitted(scheduler, count):
        call_graph(scheduler, next_turn(scheduler) and task, grouping=grouping)
    return scheduler


def started(scheduler, now=0):
    """Starts all that may run, and returns each batch's size and whether it has a lane."""
    return [(len(batch.calls), batch.is_in_a_lane) for batch in iter(lambda: scheduler.start_batch(now), None)]


def test_with_more_tasks_than_cores_each_core_takes_its_share_of_the_short_calls():
    assert started(all_waiting(7, UpTo(8, in_a_lane=8))) == [(4, True), (3, True)]
    assert started(all_waiting(7, UpTo(8, in_a_lane=2), cores=3)) == [(2, True)] * 3


def test_few_tasks_and_long_calls_get_all_cores():
    assert started(all_waiting(2, UpTo(8, in_a_lane=8))) == [(2, False)]
    assert started(all_waiting(7, UpTo(8))) == [(7, False)]


def test_a_lane_starts_while_python_runs_but_the_last_one_waits_for_it():
    scheduler, short = Scheduler(16, cores=2), UpTo(8, in_a_lane=8)
    submitted(scheduler, 4)
    for _ in range(2):
        call_graph(scheduler, next_turn(scheduler), grouping=short)
    third = next_turn(scheduler)
    assert started(scheduler) == [(2, True)]
    call_graph(scheduler, third, grouping=short)
    fourth = next_turn(scheduler)
    assert started(scheduler) == []
    call_graph(scheduler, fourth, grouping=short)
    assert started(scheduler) == [(2, True)]


def test_a_long_call_waits_for_the_lanes_to_empty_and_later_short_ones_wait_for_it():
    scheduler = all_waiting(4, UpTo(8, in_a_lane=1))
    _, long, *_ = scheduler.in_flight
    long.calls[0].grouping = UpTo(8)
    assert started(scheduler) == [(1, True)]
    scheduler.finish_batch(scheduler.batches[0], 0)
    assert started(scheduler) == [(1, False)]
    assert tasks_of(scheduler.batches[0]) == [long]


@pytest.mark.parametrize(("seconds", "expected"), [(0, [(3, False)]), (LANE_PAUSE_SECONDS, [(2, True), (1, True)])])
def test_after_a_call_that_needs_all_cores_no_lane_starts_for_a_while(seconds, expected):
    scheduler = all_waiting(4, UpTo(8, in_a_lane=8))
    scheduler.in_flight[0].calls[0].grouping = UpTo(8)
    scheduler.finish_batch(scheduler.start_batch(0), 0)
    assert started(scheduler, seconds) == expected
