from aitune_triton.runtime.relay.unread_responses import MAX_UNREAD_BYTES, UnreadResponses

SIZE = 100_000


def test_stalled_readers_are_ended_at_the_limit_and_one_that_reads_is_not():
    memory, streams = [40 << 20], {0, 1, 2, 3, "healthy"}
    unread = UnreadResponses(lambda: memory[0])
    for _ in range(5000):
        for slot in list(streams):
            size = SIZE // 10 if slot == "healthy" else SIZE
            memory[0] += 0 if slot == "healthy" else size
            if (ended := unread.note_sent(slot, size)) is not None:
                streams.remove(ended)
                unread.forget(ended)
                break
    assert streams == {"healthy"}
    assert MAX_UNREAD_BYTES < memory[0] - (40 << 20) < MAX_UNREAD_BYTES + (8 << 20)
