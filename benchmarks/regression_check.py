"""How often `perf` fails an unchanged model, and one that does its work twice."""

import subprocess

import click

from benchmarks.workloads import COMMAND, WORK, build

SOURCE = """
import torch

def load_model():
    return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8))).eval()

def run(model, x):
    return [model(x) for _ in range({times})][-1][:, 0]

def sample_inputs():
    return [torch.randn(1, 128, 512)]
"""


@click.command()
@click.option("--runs", default=10)
@click.option("--clients", default="4")
@click.option("--flag", "comparisons", multiple=True, default=("baseline", "against"))
def main(runs: int, clients: str, comparisons: list[str]) -> None:
    repositories = {}
    for name, times in (("unchanged", 1), ("slower", 2)):
        (folder := WORK / "regression_check" / name).mkdir(parents=True, exist_ok=True)
        (folder / "model.py").write_text(SOURCE.format(times=times))
        flags = ["--backend=torch", "--search-time=0", "--max-batch-size=8", f"--concurrency={clients}"]
        repositories[name] = build(folder / "model.py", folder, *flags)
    first = repositories["unchanged"]
    for option in (f"--{flag}={first if flag == 'against' else first.parent / 'report.json'}" for flag in comparisons):
        for name, repository in repositories.items():
            command = [*COMMAND, "perf", repository, option, f"--report-dir={WORK / 'regression_check' / 'reports'}"]
            codes = [subprocess.run(command, capture_output=True).returncode for _ in range(runs)]
            print(
                f"{option.partition('=')[0]}, {name}: {codes.count(1)} of {runs} failed; exit codes {codes}", flush=True
            )


if __name__ == "__main__":
    main()
