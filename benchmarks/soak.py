"""64 clients on the text-embedding example, one request in ten malformed; and then three times its capacity."""

import random

import click
import numpy as np
import torch
from tritonclient.utils import InferenceServerException

from aitune_triton.records.manifest import read_manifests
from aitune_triton.server.lifetime import running_server
from benchmarks.overload import overload
from benchmarks.soaking import soak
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
    with running_server(repository) as server, (entry := server.entry(*read_manifests(repository))).connect() as client:

        def outcome_of_one(draw: random.Random) -> str:
            row, is_good = draw.choice(list(expected)), draw.random() >= 0.1
            try:
                answer = entry.send(client, {"text": np.array([row], object)} if is_good else draw.choice(_MALFORMED))
            except InferenceServerException:
                return "good, but refused" if is_good else "malformed, and refused"
            is_right = is_good and np.allclose(answer["embedding"], expected[row], rtol=1e-3, atol=1e-4)
            return "right" if is_right else "wrong"

        outcomes = soak(server, _CLIENTS, minutes, outcome_of_one)
        share, recovery = overload(entry, [{"text": np.array([row], object)} for row in expected])
    raise SystemExit(bool(outcomes["wrong"] or outcomes["good, but refused"] or share < 0.8 or recovery > 5))


if __name__ == "__main__":
    main()
