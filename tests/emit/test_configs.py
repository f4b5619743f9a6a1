def test_no_queue_policy_is_written_unasked_as_it_makes_the_batcher_sleep(doubler):
    configs = [path.read_text() for path in doubler.glob("*/config.pbtxt")]
    assert [("dynamic_batching" in text, "queue_policy" in text) for text in configs] == [(True, False)] * 2
