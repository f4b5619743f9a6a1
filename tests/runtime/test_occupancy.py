import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aitune_triton.host.machine import usable_cores
from aitune_triton.runtime.worker.occupancy import Occupancy
from tests.support.clients import connected, infer
from tests.support.commands import build, keep_graphs_in_the_glue, linear, without_validation

AT_WORK = """
import os
from aitune_triton.runtime.worker.occupancy import Occupancy
with Occupancy(os.getppid()).at_work():
    input("!")
"""


def test_a_graph_takes_all_cores_unless_another_worker_is_at_work():
    occupancy = Occupancy(os.getpid())
    run = occupancy.at_work()(occupancy.either(lambda _: "all cores", lambda _: "its share"))
    assert run({}) == "all cores"
    with subprocess.Popen([sys.executable, "-c", AT_WORK], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.read(1) == b"!"
        assert run({}) == "its share"
        other.kill()
    assert run({}) == "all cores"


@pytest.mark.skipif(usable_cores() < 2, reason="needs a core for each instance")
def test_instances_that_borrow_cores_answer_one_client_and_many(tmp_path):
    build(tmp_path, linear(3), "--instances=2", prepare=[keep_graphs_in_the_glue, without_validation]).ok()
    serving = json.loads((tmp_path / "repo" / "model" / "1" / "serving.json").read_text())
    assert serving["graph_threads_alone"] == 2 * serving["graph_threads"] > 0
    rows = np.arange(256, dtype="f").reshape(-1, 1, 4)
    with connected(tmp_path / "repo") as client:
        for clients in (1, 8):
            with ThreadPoolExecutor(clients) as pool:
                answers = pool.map(lambda row: infer(client, {"input": row})["output"], rows)
                np.testing.assert_array_equal(list(answers), 3 * rows)
