"""The voice activity example: its speed with 32 live sequences, and a soak in which some callers never come back."""

import collections
import random
import runpy
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import click
import numpy as np
import torch

from aitune_triton.perf.meter import Meter
from aitune_triton.records.manifest import read_versions
from aitune_triton.runtime.values.limits import SEQUENCE_IDLE_SECONDS
from aitune_triton.runtime.values.streams import joined
from aitune_triton.server.lifetime import running_server
from benchmarks.memory import total_megabytes
from benchmarks.served import spread
from benchmarks.workloads import ROOT, WORK, build
from tests.support.clients import counted

EXAMPLE = ROOT / "examples" / "voice_activity" / "model.py"
_LIVE, _CHUNKS, _SOUNDS = 32, 25, 8
_BY_HAND = f"""
backend: "python"
input {{ name: "sound" data_type: TYPE_FP32 dims: [1, 640] }}
output {{ name: "speech" data_type: TYPE_FP32 dims: [1, 1] }}
sequence_batching {{ oldest {{ max_candidate_sequences: 1024 }} max_sequence_idle_microseconds: 60000000 }}
parameters {{ key: "example" value {{ string_value: "{EXAMPLE}" }} }}
"""


def write_by_hand(folder):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(_BY_HAND)
    shutil.copy(ROOT / "benchmarks" / "by_hand" / "stateful_model.py", folder / "1" / "model.py")


@torch.no_grad()
def in_pytorch(sounds):
    model, answers = runpy.run_path(str(EXAMPLE))["load_model"]().eval(), []
    for calls in sounds:
        model.reset()
        answers.append([model(torch.from_numpy(call["sound"]))["speech"].item() for call in calls])
    return answers


def compare_speed(ours, sounds, rounds):
    meters = [Meter(entry, list(map(joined, sounds))) for entry in (replace(ours, name="by_hand"), ours)]
    for live in (1, _LIVE):
        speeds = np.array([[meter.read(live).throughput for meter in meters] for _ in range(rounds)])
        by_hand, own = np.median(speeds, axis=0)
        print(
            f"{live} live: by hand {by_hand:.0f} chunks a second, ours {own:.0f}: {spread(speeds[:, 1] / speeds[:, 0])}"
        )


def soak(server, entry, sounds, count):
    expected, outcomes = in_pytorch(sounds), collections.Counter()
    with entry.connect() as client, ThreadPoolExecutor(_LIVE) as pool:

        def one_caller(number):
            draw = random.Random(number)
            place, is_abandoned = draw.randrange(_SOUNDS), draw.random() < 0.2
            length = draw.randrange(1, _CHUNKS) if is_abandoned else _CHUNKS
            answers = entry.sequence(client, sounds[place])
            heard = [next(answers)["speech"].item() for _ in range(length)]
            if not np.allclose(heard, expected[place][:length], rtol=1e-3, atol=1e-4):
                return "wrong"
            return "right, and abandoned" if is_abandoned else "right"

        for start in range(0, count, count // 5):
            outcomes.update(pool.map(one_caller, range(start, start + count // 5)))
            print(f"{outcomes.total()} sequences: {total_megabytes(server.process_id):.0f} MB", flush=True)
    time.sleep(SEQUENCE_IDLE_SECONDS + 2)
    expired = counted(server.metrics_url, 'aitune_sequences_total.*event="expired"')
    print(f"{dict(outcomes)}; {expired:.0f} expired; then {total_megabytes(server.process_id):.0f} MB")
    return outcomes


@click.command()
@click.option("--rounds", default=3)
@click.option("--soaked", default=1000, help="The sequences of the soak; 0 leaves it out.")
@click.option("--reuse", is_flag=True, help="Keep the repository of the last run.")
def main(rounds, soaked, reuse):
    repository = WORK / "sequences" / "repo"
    if not reuse:
        build(EXAMPLE, repository.parent, "--name=ours", "--no-perf")
    write_by_hand(repository / "by_hand")
    noise = np.random.default_rng(0).normal(size=(_SOUNDS, _CHUNKS, 1, 640)).astype("f")
    sounds = [[{"sound": chunk} for chunk in sound] for sound in noise]
    if rounds:
        with running_server(repository) as server:
            compare_speed(server.entry(*read_versions(repository / "ours")), sounds, rounds)
    if soaked:
        with running_server(repository, flags=["--model-control-mode=explicit", "--load-model=ours"]) as server:
            outcomes = soak(server, server.entry(*read_versions(repository / "ours")), sounds, soaked)
        raise SystemExit(bool(outcomes["wrong"]))


if __name__ == "__main__":
    main()
