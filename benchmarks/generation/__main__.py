"""Each way answers the same requests, from clients that each send the next one at once, in alternating rounds."""

import contextlib
import functools
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import click
import numpy as np
from huggingface_hub.constants import HF_HUB_CACHE

from aitune_triton.host.machine import hardware
from aitune_triton.records.manifest import read_versions
from aitune_triton.server.lifetime import running_server
from benchmarks.by_hand.repositories import write_generators
from benchmarks.served import spread
from benchmarks.variants import gated_replies, gated_texts
from benchmarks.workloads import WORK, build, build_variant, lines

from .transformers_batching import TransformersBatching
from .workloads import WORKLOADS

_SHORT, _LONG, _LONG_REQUESTS = 4, 200, 4
_CHAT_GATES = {"int8": 0.75, "int4": 0.3}
"""The share of PyTorch's words that short replies must keep. So small a model loses over half in int4."""


def ask(entry, client, request):
    """The whole text, also of a stream."""
    return b"".join(array.item() for array in entry.send(client, request).values()).decode()


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def compare_throughput(ways, requests, clients, rounds):
    seconds, answers = {name: [] for name in ways}, {}
    for number in range(rounds):
        for name in list(ways)[:: -1 if number % 2 else 1]:
            with ThreadPoolExecutor(clients) as pool:
                taken, answers[name] = timed(lambda name=name: list(pool.map(ways[name], requests)))
            seconds[name].append(taken)
    print(f"\n{clients} clients\n\n| Way | Requests/s | Over eager | Texts equal to eager's |\n" + "| --- " * 4 + "|")
    for name, own in seconds.items():
        equal = sum(map(str.__eq__, answers[name], answers["eager"]))
        cells = f"{len(requests) / statistics.median(own):.2f} | {spread(np.divide(seconds['eager'], own))}"
        print(f"| {name} | {cells} | {equal} of {len(requests)} |", flush=True)


def short_among_long(way, requests, rounds):
    """The time of a short request while long ones run, over its time alone."""

    def asking(place, count):
        return functools.partial(way, requests[place] | {"max_new_tokens": np.array(count)})

    ratios, short = [], asking(0, _SHORT)
    for _ in range(rounds):
        alone = statistics.median(timed(short)[0] for _ in range(5))
        with ThreadPoolExecutor(_LONG_REQUESTS) as pool:
            long = [pool.submit(asking(1 + place, _LONG)) for place in range(_LONG_REQUESTS)]
            time.sleep(_LONG / _SHORT * alone / 4)
            ratios.append(statistics.median(timed(short)[0] for _ in range(3)) / alone)
            if any(future.done() for future in long):
                raise click.ClickException("a long request ended before the short ones")
    return ratios


def build_ours(name, folder):
    path = WORKLOADS[name].path
    build(path, folder, "--name=ours", "--no-perf")
    if name == "distilgpt2":
        build_variant(path, gated_texts(lines(5, 20)), folder, "ours_int8", "--precision=int8", "--no-perf")
    for precision, at_least in _CHAT_GATES.items() if name == "chat" else ():
        gate = gated_replies(lines(5, 20)[:32], at_least)
        build_variant(path, gate, folder, f"ours_{precision}", f"--precision={precision}", "--no-perf")


def compare_ways(name, loads, rounds, reuse):
    workload, folder = WORKLOADS[name], WORK / "generation" / name
    if not reuse:
        build_ours(name, folder)
    repository = folder / "repo"
    for other in (other for other in repository.iterdir() if not other.name.startswith("ours")):
        shutil.rmtree(other)
    peers, requests = write_generators(repository, workload.path, workload.inputs, workload.kind), workload.requests()
    (manifest,) = read_versions(repository / "ours")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(running_server(repository, environment={"HF_HUB_CACHE": HF_HUB_CACHE}))
        ours, plain = server.entry(manifest), replace(manifest.interface, streams=False, max_batch_size=8)
        entries = [*(replace(ours, name=peer, models=(peer,), interface=plain) for peer in peers), ours]
        entries += [server.entry(each) for lower in sorted(repository.glob("ours_*")) for each in read_versions(lower)]
        client = stack.enter_context(ours.connect())
        ways = {entry.name: functools.partial(ask, entry, client) for entry in entries}
        if name == "distilgpt2":
            ways["Transformers' continuous batching"] = batching = TransformersBatching()
            stack.callback(batching.stop)
        print(f"\n{name}; ours is {manifest.settings.describe()}.")
        for way in ways.values():
            way(requests[-1])
        for clients in loads:
            compare_throughput(ways, requests[: workload.counts[clients]], clients, rounds)
        if name == "distilgpt2":
            ratios = short_among_long(ways["ours"], requests, rounds)
            print(f"\nA short request among long ones, over alone: {spread(ratios)}")


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--clients", "loads", type=click.Choice([1, 8]), multiple=True, default=[1, 8])
@click.option("--rounds", default=3)
@click.option("--reuse", is_flag=True, help="Keep the repositories of the last run.")
def main(workloads, loads, rounds, reuse):
    print(hardware())
    for name in workloads or WORKLOADS:
        compare_ways(name, loads, rounds, reuse)


if __name__ == "__main__":
    main()
