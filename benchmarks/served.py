"""`make bench`: each workload served in several ways by one Triton, and measured in alternating rounds."""

import shutil
import statistics
from collections.abc import Sequence
from dataclasses import replace

import click
import numpy as np
from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

from aitune_triton.checks.comparison import Judge
from aitune_triton.host.machine import hardware
from aitune_triton.perf.meter import Meter
from aitune_triton.records.manifest import REPORT_FILE, read_stored, read_versions
from aitune_triton.records.report import Report
from aitune_triton.server.entry import Entry
from aitune_triton.server.lifetime import running_server
from benchmarks.by_hand.repositories import write_baselines, write_peers
from benchmarks.limit import Limit
from benchmarks.memory import model_megabytes
from benchmarks.workloads import WORK, WORKLOADS, build, build_variant

_VARIANTS = ("batch_requests", "openvino", "inductor")
_BUILT = ("ours", *_VARIANTS, "int8")
_PEERS = dict.fromkeys(peer for workload in WORKLOADS.values() for peer in workload.peers)
_WAYS = ("by_hand", *_PEERS, *_VARIANTS, "int8", "graphs_alone")
_USUAL_WAYS = tuple(way for way in _WAYS if way != "inductor")


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def build_ours(name: str, flags: Sequence[str], ways: Sequence[str]) -> None:
    workload, folder = WORKLOADS[name], WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    build(workload.path, folder, "--name=ours", *flags)
    if "batch_requests" in ways:
        build_variant(workload.path, "batch_requests = True", folder, "batch_requests", *flags)
    if "openvino" in ways:
        build(workload.path, folder, "--name=openvino", "--backend=openvino", *flags)
    if "inductor" in ways:
        build(workload.path, folder, "--name=inductor", "--backend=torch", "--backend=inductor", *flags)
    if "int8" not in ways:
        return
    if gate := workload.gated():
        build_variant(workload.path, gate, folder, "int8", "--precision=int8", *flags)
    else:
        print(f"{name} is not built in int8{': PHOTOS names no folder of photographs' * (name == 'resnet')}.")


def compare_ways(name: str, loads: Sequence[int], rounds: int, ways: Sequence[str]) -> None:
    workload, repository = WORKLOADS[name], WORK / name / "repo"
    workload = replace(workload, peers=tuple(peer for peer in workload.peers if peer in ways))
    for folder in (folder for folder in repository.iterdir() if not folder.name.startswith(_BUILT)):
        shutil.rmtree(folder)
    baselines = [*write_baselines(repository, workload, "by_hand" in ways), *write_peers(repository, workload)]
    limit = Limit(workload) if max(loads) > 1 and "graphs_alone" in ways else None
    requests = [{workload.input_name: np.array([row], object)} for row in workload.rows()]
    hub = {"HF_HOME": HF_HOME, "HF_HUB_CACHE": HF_HUB_CACHE}  # Optimum looks in the first, the others in the second.
    with running_server(repository, environment=hub) as server:
        (manifest,) = read_versions(repository / "ours")
        ours = server.entry(manifest)
        entries = [*(replace(ours, name=baseline, models=(baseline,)) for baseline in baselines), ours]
        for variant in _VARIANTS:
            entries += map(server.entry, read_versions(repository / variant))
        require_same_answers(entries, requests[:16], Judge(manifest.interface, manifest.tolerance))
        in_int8 = read_versions(repository / "int8")
        entries += map(server.entry, in_int8)
        for clients in loads:
            meters = [Meter(entry, requests) for entry in entries]
            readings, limits = {meter: [] for meter in meters}, []
            for number in range(rounds):
                for meter in meters[:: -1 if number % 2 else 1]:
                    readings[meter].append(meter.read(clients))
                limits += [limit.rows_per_second()] if limit and clients > 1 else []
            speeds = {meter: np.array([reading.throughput for reading in readings[meter]]) for meter in meters}
            print(f"\n{name}, {clients} clients; ours is {manifest.settings.describe()}\n")
            print("| Way | Requests/s | Over eager | p50 ms | p99 ms | MB |\n" + "| --- " * 6 + "|")
            for meter in meters:
                p50, p99 = np.median([(reading.p50_ms, reading.p99_ms) for reading in readings[meter]], axis=0)
                megabytes = model_megabytes(server.process_id, meter.entry.name)
                cells = f"{np.median(speeds[meter]):.1f} | {spread(speeds[meter] / speeds[meters[0]])}"
                print(f"| {meter.entry.name} | {cells} | {p50:.1f} | {p99:.1f} | {megabytes:.0f} |")
            if limits:
                share = spread(speeds[meters[entries.index(ours)]] / limits)
                print(f"\nOur graphs alone answer {np.median(limits):.1f} a second. Served, ours has {share} of that.")
                print(f"\nOur Python, in ms for each module call: {spread(limit.overheads_ms)}")
        for gated in in_int8:
            report = read_stored(repository / gated.folder / REPORT_FILE, Report)
            chosen = ", ".join(model.candidate for model in report.models if model.candidate)
            print(f"\nint8 is {chosen}, as {gated.settings.describe()}; {report.validation.accuracy.describe()}")


def require_same_answers(entries: Sequence[Entry], requests: Sequence[dict], judge: Judge) -> None:
    with entries[0].connect() as client:
        for request in requests:
            expected, *others = (entry.send(client, request) for entry in entries)
            for entry, answer in zip(entries[1:], others, strict=True):
                if problem := judge(expected, answer).problem:
                    raise click.ClickException(f"{entry.name}: {problem}")


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--clients", type=int, multiple=True, default=(1, 8))
@click.option("--rounds", default=5)
@click.option("--reuse", is_flag=True, help="Keep the repositories of the last run.")
@click.option("--no-search", is_flag=True, help="Build with --no-perf.")
@click.option("--way", "ways", type=click.Choice(_WAYS), multiple=True, default=_USUAL_WAYS, help="Beside eager, ours.")
def main(
    workloads: Sequence[str], clients: Sequence[int], rounds: int, reuse: bool, no_search: bool, ways: Sequence[str]
) -> None:
    print(hardware())
    for name in workloads or WORKLOADS:
        if not reuse:
            build_ours(name, ["--no-perf"] * no_search, ways)
        compare_ways(name, clients, rounds, ways)


if __name__ == "__main__":
    main()
