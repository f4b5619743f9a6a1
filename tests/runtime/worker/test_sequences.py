"""Sequences in one worker, without a server."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from aitune_triton.runtime.values.limits import SEQUENCE_IDLE_SECONDS
from aitune_triton.runtime.values.messages import Fault, SequencePlace
from aitune_triton.runtime.worker import sequences
from tests.support.worker import double, working


def start_sequence(model):
    model.words = ["start"]


def run(model, word):
    model.words.append(word[0])
    model.count += 1
    double(1)
    if word == ["bad"]:
        raise KeyError("bad")
    if word == ["huge"]:
        model.ballast = torch.empty(1 << 20)
    if word == ["view"]:
        model.last = torch.empty(1 << 20)[-1:]
    return [f"{' '.join(model.words)} {model.count.item()}"]


@pytest.fixture
def worker():
    with working(run, SimpleNamespace(count=torch.tensor(0)), start_sequence=start_sequence) as worker:
        yield worker


def say(worker, name, word, is_first=False, is_last=False):
    return worker.send(word, SequencePlace(name, is_first, is_last)).result(60)


def test_sequences_in_flight_together_each_keep_their_own_state(worker):
    for number, expected in enumerate(["start {0} 1", "start {0} {0} 2"]):
        with worker.paused():
            answers = {name: worker.send(name, SequencePlace(name, number == 0, False)) for name in "abc"}
        assert {name: answer.result(60) for name, answer in answers.items()} == {n: expected.format(n) for n in "abc"}
    assert say(worker, "a", "anew", is_first=True) == "start anew 1"


def test_a_request_that_fails_or_is_refused_leaves_the_state_as_it_was(worker, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_SEQUENCE_BYTES", 1 << 20)
    say(worker, 7, "one", is_first=True)
    assert say(worker, 7, "bad").message == "KeyError: 'bad'"
    assert "limit of 1 MiB" in say(worker, 7, "huge").message
    assert say(worker, 7, "two") == "start one two 2"


@pytest.mark.parametrize("how", ["ended", "expired", "failed at its start"])
def test_a_sequence_without_state_is_never_answered_from_fresh_state(worker, how):
    say(worker, 7, "bad" if how == "failed at its start" else "one", is_first=True, is_last=how == "ended")
    worker.sequences.drop_idle_ones(time.monotonic() + SEQUENCE_IDLE_SECONDS + (1 if how == "expired" else -5))
    refusal = say(worker, 7, "two")
    assert (refusal.fault, "start it again" in refusal.message) == (Fault.REFUSED, True)
    events = {dict(labels)["event"] for _, labels in worker.tally.take()}
    assert events == {"started", "expired" if how == "expired" else "ended"}


def test_after_a_start_that_never_arrived_the_old_state_of_its_id_is_not_used(worker):
    say(worker, 7, "old", is_first=True)
    assert "start it again" in worker.send("new", SequencePlace(7, False, False, start_number=1)).result(60).message


def test_a_large_table_beside_the_state_is_not_counted_as_part_of_it(monkeypatch):
    monkeypatch.setattr(sequences, "MAX_SEQUENCE_BYTES", 1 << 20)
    model = SimpleNamespace(count=torch.tensor(0), table=np.zeros(1 << 20))
    with working(run, model, start_sequence=start_sequence) as worker:
        assert say(worker, 7, "one", is_first=True) == "start one 1"


def test_one_sequence_cannot_fill_the_memory_of_all_through_views(worker, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_VIEWED_BYTES", 1 << 20)
    say(worker, 7, "one", is_first=True)
    assert "views of larger tensors" in say(worker, 7, "view").message
    assert say(worker, 7, "two") == "start one two 2"


def test_the_number_of_sequences_is_bounded(worker, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_SEQUENCES", 1)
    say(worker, "a", "one", is_first=True)
    assert say(worker, "b", "one", is_first=True).fault == Fault.OVERLOADED
    say(worker, "a", "two", is_last=True)
    assert say(worker, "b", "one", is_first=True) == "start one 1"


def test_the_memory_of_all_sequences_is_bounded_and_given_back(worker, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_ALL_SEQUENCES_BYTES", 6 << 20)
    say(worker, "a", "huge", is_first=True)
    say(worker, "b", "one", is_first=True)
    assert say(worker, "b", "huge").fault == Fault.OVERLOADED
    say(worker, "a", "two", is_last=True)
    assert say(worker, "b", "huge") == "start one huge 2"
