"""The graphs that `benchmarks.served` built, alone in one process: in ONNX Runtime, and in OpenVINO."""

import statistics
import sys
import time

import click
import numpy as np

from aitune_triton.backends.openvino.runner import import_openvino
from aitune_triton.host.machine import hardware, usable_cores
from aitune_triton.runtime.graphs.onnx_session import open_session
from benchmarks.by_hand.peers import INSTALLED
from benchmarks.served import spread
from benchmarks.workloads import WORK

OPENVINO = import_openvino().Core()
_ROUNDS = 7
_SHAPES = {"minilm": [(1, 18), (8, 32), (8, 128)], "resnet": [(1, 3, 224, 224), (4, 3, 224, 224)]}


def feed_for(session, shape):
    draw = np.random.default_rng(0)
    return {
        port.name: draw.standard_normal(shape, np.float32) if "float" in port.type else np.ones(shape, np.int64)
        for port in session.get_inputs()
    }


def seconds(run, feed):
    """The first call pays for the other engine's threads, which spin on for a while."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return min(times)


def compare_engines(name, precision, session, compiled):
    for shape in _SHAPES[name]:
        feed = feed_for(session, shape)
        engines = (lambda feed: session.run(None, feed), compiled)
        ours, theirs = np.transpose([[seconds(run, feed) for run in engines] for _ in range(_ROUNDS)])
        print(f"| {name} | {precision} | {shape} | {1e3 * statistics.median(ours):.1f} | {spread(ours / theirs)} |")


def in_int8(source, name):
    """Each engine's own quantiser, calibrated on one made-up input. Only their speed means anything."""
    import nncf

    from aitune_triton.backends.conversion import ConversionJob
    from aitune_triton.backends.precisions.int8 import convert_statically

    feed, folder = feed_for(open_session(source), _SHAPES[name][0]), WORK / name / "engines"
    folder.mkdir(exist_ok=True)
    np.savez(folder / "feed.npz", **feed)
    kind = nncf.ModelType.TRANSFORMER if name == "minilm" else None
    theirs = nncf.quantize(OPENVINO.read_model(source), nncf.Dataset([feed]), model_type=kind, subset_size=1)
    return convert_statically(ConversionJob(source, folder / "int8", [folder / "feed.npz"])), theirs


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice(list(_SHAPES)))
def main(workloads):
    sys.path.append(str(INSTALLED))
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": usable_cores(),
        "ENABLE_HYPER_THREADING": True,
    }
    print(
        f"{hardware()}\n\n| Graph | Precision | Input | ONNX Runtime, ms | OpenVINO's speed over it |\n"
        + "| --- " * 5
        + "|"
    )
    for name in workloads or _SHAPES:
        source = WORK / name / "repo" / "by_hand_graph" / "1" / "model.onnx"
        for precision, (ours, theirs) in (("fp32", (source, source)), ("int8", in_int8(source, name))):
            session = open_session(ours, threads=usable_cores())
            compare_engines(name, precision, session, OPENVINO.compile_model(theirs, "CPU", settings))


if __name__ == "__main__":
    main()
