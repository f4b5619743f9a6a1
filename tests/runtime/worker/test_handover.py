import os
import queue

import pytest

from aitune_triton.runtime.worker.handover import SpareThread

ALL_CORES = os.sched_getaffinity(0)


@pytest.mark.parametrize("cores", [ALL_CORES, {min(ALL_CORES)}, {max(ALL_CORES)}])
def test_a_woken_thread_may_use_the_cores_that_the_process_has_now(cores):
    seen = queue.SimpleQueue()
    thread = SpareThread(lambda _: seen.put(os.sched_getaffinity(0)))
    thread.start()
    os.sched_setaffinity(os.getpid(), cores)
    try:
        thread.wake_on(min(cores), "work")
        assert seen.get(timeout=60) == cores
    finally:
        os.sched_setaffinity(os.getpid(), ALL_CORES)
