import os
import signal
import time

import pytest

from aitune_triton.errors import AttemptFailedError
from aitune_triton.host.child import run_in_child


def misbehave(how):
    if how == "hang":
        time.sleep(600)
    if how == "raise":
        raise MemoryError("no room")
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()


def test_the_work_is_done_in_another_process():
    assert run_in_child(misbehave, "not at all", seconds=120) != os.getpid()


@pytest.mark.parametrize(
    ("how", "seconds", "words"),
    [("hang", 1, "stopped after 1 s"), ("raise", 120, "no room"), ("crash", 120, "SIGKILL")],
)
def test_a_hang_or_a_crash_fails_one_attempt(how, seconds, words):
    with pytest.raises(AttemptFailedError, match=words):
        run_in_child(misbehave, how, seconds=seconds)
