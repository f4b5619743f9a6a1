"""Each way answers the same requests, from clients that each send the next one at once, in alternating rounds."""

import contextlib
import functools
import importlib.util
import random
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from huggingface_hub.constants import HF_HUB_CACHE

from aitune_triton.host.machine import hardware, usable_cores
from aitune_triton.records.manifest import read_versions
from aitune_triton.server.lifetime import running_server
from benchmarks.by_hand.repositories import write_generator
from benchmarks.served import spread
from benchmarks.workloads import WORK, build, lines

from .peers import CTranslate2, TransformersBatching

MODEL = Path(__file__).with_name("model.py")
_FLAGS = ("--name=ours", "--no-perf")
_REQUESTS = {1: 12, 8: 32}
_SHORT, _LONG, _LONG_REQUESTS = 4, 200, 4


def ask(entry, client, prompt, count):
    request = {"prompt": np.array([prompt.encode()], object), "max_new_tokens": np.array(count)}
    return entry.send(client, request)["text"].item().decode()


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def compare_throughput(ways, requests, clients, rounds):
    seconds, answers = {name: [] for name in ways}, {}
    for number in range(rounds):
        for name in list(ways)[:: -1 if number % 2 else 1]:
            with ThreadPoolExecutor(clients) as pool:
                taken, answers[name] = timed(lambda name=name: list(pool.map(ways[name], *zip(*requests, strict=True))))
            seconds[name].append(taken)
    print(f"\n{clients} clients\n\n| Way | Requests/s | Over eager | Texts equal to eager's |\n" + "| --- " * 4 + "|")
    for name, own in seconds.items():
        equal = sum(map(str.__eq__, answers[name], answers["eager"]))
        cells = f"{len(requests) / statistics.median(own):.2f} | {spread(np.divide(seconds['eager'], own))}"
        print(f"| {name} | {cells} | {equal} of {len(requests)} |", flush=True)


def short_among_long(way, prompts, rounds):
    """The time of a short request while long ones run, over its time alone."""
    ratios, short = [], functools.partial(way, prompts[0], _SHORT)
    for _ in range(rounds):
        alone = statistics.median(timed(short)[0] for _ in range(5))
        with ThreadPoolExecutor(_LONG_REQUESTS) as pool:
            long = [pool.submit(way, prompt, _LONG) for prompt in prompts[1 : 1 + _LONG_REQUESTS]]
            time.sleep(_LONG / _SHORT * alone / 4)
            ratios.append(statistics.median(timed(short)[0] for _ in range(3)) / alone)
            if any(future.done() for future in long):
                raise click.ClickException("a long request ended before the short ones")
    return ratios


@click.command()
@click.option("--clients", "loads", type=click.Choice(list(_REQUESTS)), multiple=True, default=list(_REQUESTS))
@click.option("--rounds", default=3)
@click.option("--reuse", is_flag=True, help="Keep the repository of the last run.")
def main(loads, rounds, reuse):
    print(hardware())
    repository = WORK / "generation" / "repo" if reuse else build(MODEL, WORK / "generation", *_FLAGS)
    shutil.rmtree(repository / "eager", ignore_errors=True)
    write_generator(repository / "eager", MODEL)
    prompts, draw = [line.decode() for line in lines(4, 40)], random.Random(0)
    requests = [(prompt, draw.randint(6, 40)) for prompt in prompts]
    (manifest,) = read_versions(repository / "ours")
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(running_server(repository, environment={"HF_HUB_CACHE": HF_HUB_CACHE})).entry(
            manifest
        )
        client, eager = stack.enter_context(ours.connect()), replace(ours, name="eager", models=("eager",))
        ways = {entry.name: functools.partial(ask, entry, client) for entry in (eager, ours)}
        ways["Transformers' continuous batching"] = batching = TransformersBatching()
        stack.callback(batching.stop)
        if importlib.util.find_spec("ctranslate2"):
            ways["CTranslate2"] = CTranslate2(usable_cores())
        else:
            print("CTranslate2 is not installed, and is left out.")
        print(f"Ours is {manifest.settings.describe()}.")
        for way in ways.values():
            way(*requests[-1])
        for clients in loads:
            compare_throughput(ways, requests[: _REQUESTS[clients]], clients, rounds)
        print(
            f"\nA short request among long ones, over alone: {spread(short_among_long(ways['ours'], prompts, rounds))}"
        )


if __name__ == "__main__":
    main()
