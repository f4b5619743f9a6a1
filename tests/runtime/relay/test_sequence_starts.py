from aitune_triton.runtime.relay.sequence_starts import SequenceStarts
from aitune_triton.runtime.values.messages import SequencePlace

FIRST, NEXT, LAST = SequencePlace(7, True, False), SequencePlace(7, False, False), SequencePlace(7, False, True)


def test_each_request_follows_the_latest_start_of_its_id_until_that_ends():
    starts = SequenceStarts()
    steps = list(map(starts.numbered, [NEXT, FIRST, NEXT, FIRST, LAST, NEXT, FIRST]))
    assert [step.start_number for step in steps] == [None, 0, 0, 1, 1, None, 2]
