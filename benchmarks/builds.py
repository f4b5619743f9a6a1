"""What builds cost, and what they choose when int8 competes."""

import contextlib
import json
import os
import subprocess
import sys
import time

import click
import psutil

from benchmarks.memory import total_megabytes
from benchmarks.workloads import COMMAND, ROOT, WORK, WORKLOADS

RUN = time.time()  # In each model.py, so that the cache of an earlier run is not used.
MINILM = WORKLOADS["minilm"].path.read_text()
MORE_SAMPLES = """
few = sample_inputs
def sample_inputs():
    return [{"text": [f"{n} {line}" for line in sample["text"]]} for n in range(10) for sample in few()]
"""
COSINE = """
def accept(expected, actual):
    return torch.cosine_similarity(expected["embedding"], actual["embedding"]).min() >= 0.98
"""
CASES = {
    "minilm": (MINILM, []),
    "unchanged": (MINILM, []),
    "ten_times_the_samples": (MINILM + MORE_SAMPLES, []),
    "int8_cosine": (MINILM + COSINE, ["--precision=int8", "--no-perf"]),
    "int8_tight": (MINILM, ["--precision=int8", "--rtol=1e-3", "--atol=1e-4", "--no-perf"]),
} | {
    name: (
        (ROOT / "examples" / name / "model.py").read_text(),
        ["--backend=onnxruntime", "--min-share=0.01", "--no-perf"],
    )
    for name in ("text_generation", "translation", "speech_to_text", "text_classification", "text_to_image")
}


def measure(name: str, source: str, flags: list[str]) -> None:
    folder = WORK / "builds"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(f"{source}\nRUN = {RUN}\n")
    start, peak = time.monotonic(), 0.0
    with subprocess.Popen(
        [*COMMAND, "build", "model.py", "--out=repo", *flags], cwd=folder, stdout=sys.stderr
    ) as build:
        while build.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, total_megabytes(os.getpid()))
            time.sleep(0.5)
    if build.returncode:
        raise click.ClickException(f"{name} did not build")
    report = json.loads((folder / "report.json").read_text())
    chosen = "; ".join(f"{a['module']}: {a['candidate']}" for a in report["attempts"] if a["status"] == "chosen")
    figures = f"{time.monotonic() - start:.0f} | {report['seconds']['tune']:.1f} | {peak / 1e3:.1f}"
    print(f"| {name} | {figures} | {chosen} | {report['validation']['largest_error']:.1g} |", flush=True)


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
def main(cases: list[str]) -> None:
    start = time.monotonic()
    subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)
    print(f"--help: {time.monotonic() - start:.2f} s\n")
    print("| Build | Seconds | In tuning | Peak GB | Chosen | Largest error |\n" + "| --- " * 6 + "|")
    for name in cases or CASES:
        source, flags = CASES[name]
        measure(name, source, flags)


if __name__ == "__main__":
    main()
