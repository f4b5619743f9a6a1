"""Who fails, and who runs again, when a worker is lost."""

from aitune_triton.runtime.relay.open_requests import OpenRequest, OpenRequests
from aitune_triton.runtime.values.messages import Request, SequencePlace


def in_slots(count, slots=4, steps=None):
    requests = OpenRequests(slots)
    opened = [OpenRequest(Request({}, {}, sequence=steps and steps[n]), None, 0, 0) for n in range(count)]
    requests.queued.extend(opened)
    fill(requests)
    return requests, opened


def fill(requests):
    while opened := requests.next_for_a_slot():
        requests.give_slot(opened)


def test_the_cause_never_runs_again_and_the_others_run_together():
    requests, (first, cause, begun, last, queued) = in_slots(5)
    begun.has_responded = True
    assert set(requests.after_a_loss([cause])) == {cause, begun}
    assert list(requests.queued) == [first, last, queued]
    assert not any(opened.request.runs_alone for opened in requests.queued)


def test_requests_that_shared_the_fatal_call_each_get_one_of_their_own():
    requests, (one, other) = in_slots(2)
    assert list(requests.after_a_loss([one, other])) == []
    assert one.request.runs_alone and other.request.runs_alone
    fill(requests)
    assert list(requests.after_a_loss([other])) == [other]


def test_a_request_of_a_sequence_waits_for_the_one_before_it():
    steps = [SequencePlace(name, False, False) for name in "aab"]
    requests, (first, second, other) = in_slots(3, steps=steps)
    assert list(requests.in_slots.values()) == [first, other]
    requests.free_slot(first.request.slot)
    fill(requests)
    assert list(requests.in_slots.values()) == [other, second]
