"""64 clients on the text-embedding example, one request in ten malformed."""

import collections
import random
import time
from concurrent.futures import ThreadPoolExecutor

import click
import numpy as np
import torch
from tritonclient.utils import InferenceServerException

from aitune_triton.records.manifest import read_manifests
from aitune_triton.server.lifetime import running_server
from benchmarks.memory import total_megabytes
from benchmarks.workloads import WORK, WORKLOADS, build

_CLIENTS = 64
_MALFORMED = [
    {"text": np.array([b"\xff\xfe"], object)},
    {"text": np.array([7])},
    {"text": np.array([b"a"] * 5000, object)},
    {"other": np.array([b"a"], object)},
]


@click.command()
@click.option("--minutes", default=10)
def main(minutes: int) -> None:
    workload = WORKLOADS["minilm"]
    repository, source = build(workload.path, WORK / "soak", "--no-perf"), workload.source()
    model = source.load_model()
    with torch.no_grad():
        expected = {row: source.run(model, [row.decode()])["embedding"].numpy() for row in workload.rows()}
    with running_server(repository) as server:
        entry, end = server.entry(*read_manifests(repository)), time.monotonic() + 60 * minutes

        def ask_until_the_end(seed: int) -> collections.Counter[str]:
            draw, outcomes = random.Random(seed), collections.Counter()
            with entry.connect() as client:
                while time.monotonic() < end:
                    row, is_good = draw.choice(list(expected)), draw.random() >= 0.1
                    request = {"text": np.array([row], object)} if is_good else draw.choice(_MALFORMED)
                    try:
                        answer = entry.send(client, request)["embedding"]
                    except InferenceServerException:
                        outcomes["good, but refused" if is_good else "malformed, and refused"] += 1
                    else:
                        is_right = is_good and np.allclose(answer, expected[row], rtol=1e-3, atol=1e-4)
                        outcomes["right" if is_right else "wrong"] += 1
            return outcomes

        with ThreadPoolExecutor(_CLIENTS) as pool:
            clients = pool.map(ask_until_the_end, range(_CLIENTS))
            for minute in range(1, minutes + 1):
                time.sleep(60)
                print(f"minute {minute}: {total_megabytes(server.process_id):.0f} MB", flush=True)
            outcomes = sum(clients, collections.Counter())
    print(dict(outcomes))
    raise SystemExit(bool(outcomes["wrong"] or outcomes["good, but refused"]))


if __name__ == "__main__":
    main()
