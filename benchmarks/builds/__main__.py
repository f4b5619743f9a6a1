"""What builds cost in time, memory and disk, and what they choose when int8 competes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from aitune_triton.host.machine import hardware
from benchmarks.builds.costs import Builder, bare_export_seconds, eager_megabytes, served_megabytes
from benchmarks.workloads import ROOT, WORK

HERE = Path(__file__).parent
_GB_BESIDES_WEIGHTS, _TIMES_THE_WEIGHTS = 1.5, 3
_LLAMA_GB = 4.4

MORE_SAMPLES = """
few = sample_inputs
def sample_inputs():
    return [{"text": [f"{n} {line}" for line in sample["text"]]} for n in range(10) for sample in few()]
"""
COSINE = """
def accept(expected, actual):
    return torch.cosine_similarity(expected["embedding"], actual["embedding"]).min() >= 0.98
"""


def example(name: str) -> str:
    return (ROOT / "examples" / name / "model.py").read_text()


def memory_beside_eager(builder: Builder) -> str:
    ours, eager = served_megabytes(builder.repository), eager_megabytes(builder.folder)
    return f"The server holds {ours:.0f} MB, and {eager:.0f} in eager PyTorch: {ours / eager:.2f} times."


def minilm(builder: Builder) -> Iterator[str]:
    cost = builder.build(example("text_embedding"))
    yield cost.describe()
    bare = bare_export_seconds(builder.folder)
    yield f"A bare export takes {bare:.1f} s, so the build takes {cost.seconds / bare:.1f} times that."
    yield memory_beside_eager(builder)
    yield f"Unchanged: {builder.build(example('text_embedding')).describe()}"


def smollm2(builder: Builder) -> Iterator[str]:
    yield builder.build(example("chat")).describe()
    yield memory_beside_eager(builder)


def checkpoints(builder: Builder) -> Iterator[str]:
    source = (HERE / "distilbert.py").read_text()
    first = builder.build(source)
    yield first.describe()
    for what, setting in (("New weights", "seed=1"), ("New labels", "labels=bad,good")):
        cost = builder.build(source, "--set", setting)
        yield f"{what}, {cost.seconds / first.seconds:.2f} of the first: {cost.describe()}"


def llama_1b(builder: Builder) -> Iterator[str]:
    cap = _TIMES_THE_WEIGHTS * _LLAMA_GB + _GB_BESIDES_WEIGHTS
    cost = builder.build((HERE / "llama.py").read_text(), "--no-perf", "--no-cache", cap_gb=cap)
    yield f"Under a cap of {cap:.1f} GB: {cost.describe()}"


def many_samples(builder: Builder) -> Iterator[str]:
    yield builder.build(example("text_embedding") + MORE_SAMPLES).describe()


def int8(builder: Builder) -> Iterator[str]:
    source, flags = example("text_embedding"), ("--precision=int8", "--no-perf")
    yield f"By cosine: {builder.build(source + COSINE, *flags).describe()}"
    yield f"By a tight tolerance: {builder.build(source, *flags, '--rtol=1e-3', '--atol=1e-4').describe()}"


def larger_examples(builder: Builder) -> Iterator[str]:
    for name in ("text_generation", "translation", "speech_to_text", "text_classification", "text_to_image"):
        cost = builder.build(example(name), "--backend=onnxruntime", "--min-share=0.01", "--no-perf")
        yield f"{name}: {cost.describe()}"


CASES = {case.__name__: case for case in (minilm, smollm2, checkpoints, llama_1b, many_samples, int8, larger_examples)}


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
def main(cases: list[str]) -> None:
    print(hardware())
    WORK.mkdir(parents=True, exist_ok=True)
    for name in cases or CASES:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            print(f"\n{name}")
            for line in CASES[name](Builder(Path(folder))):
                print(f"- {line}", flush=True)


if __name__ == "__main__":
    main()
