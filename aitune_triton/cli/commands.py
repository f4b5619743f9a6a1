"""The commands and their options."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from .. import __version__
from ..errors import MissingError
from ..options import BACKENDS, LAYOUTS, PRECISIONS, STRATEGIES, BuildOptions, Programs, TuneOptions
from .reporting import reported

_DEFAULTS = TuneOptions()
_PATH = click.Path(path_type=Path, resolve_path=True)
_PORT = click.IntRange(1, 65535)


def _client_counts(_: object, __: object, text: str) -> tuple[int, ...]:
    try:
        return tuple(sorted({int(count) for count in text.split(",")}))
    except ValueError:
        raise click.BadParameter("give whole numbers between commas, such as 1,8") from None


def _program(_: object, __: object, text: str | None) -> Path | None:
    return None if text is None else Path(text).absolute() if "/" in text else Path(text)


_model = click.argument(
    "model", type=click.Path(path_type=Path), callback=lambda _, __, path: path.parent.resolve() / path.name
)
_repository = click.argument(
    "repository", type=click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True)
)
_inputs = click.option(
    "--inputs",
    type=click.Path(exists=True, dir_okay=False, path_type=Path, resolve_path=True),
    help="Samples for an ONNX file (.npz).",
)
_min_depth = click.option(
    "--min-depth", type=click.IntRange(0), default=_DEFAULTS.min_depth, help="The root is at depth 0."
)
_max_depth = click.option(
    "--max-depth", type=click.IntRange(0), default=_DEFAULTS.max_depth, help="Look no deeper than this."
)
_tritonserver = click.option("--tritonserver", callback=_program, metavar="PATH", help="The server to use.")
_perf_analyzer = click.option("--perf-analyzer", callback=_program, metavar="PATH", help="The perf_analyzer to use.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(__version__, prog_name="aitune-triton")
def main() -> None:
    """Turn a PyTorch model into a tuned, validated Triton model repository.

    Exit codes: 0 done; 1 a check failed; 2 bad usage or a bad model; 3 something is missing on this machine.
    """


@main.command()
@_model
@_inputs
@_min_depth
@_max_depth
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@reported
def inspect(model: Path, inputs: Path | None, min_depth: int, max_depth: int, as_json: bool) -> None:
    """Show the modules that run, and their share of the time."""
    TuneOptions(min_depth=min_depth, max_depth=max_depth)
    from ..results.inspection import module_rows
    from ..workflow.loading import inspect_samples, loaded

    with _stdout_to_stderr(), loaded(model, inputs) as user_model:
        inspection = inspect_samples(user_model, 10, 5, range(min_depth, max_depth + 1))
    for note in user_model.notes:
        click.echo(note, err=True)
    if as_json:
        click.echo(
            json.dumps(
                {"total_execution_time": inspection.total_execution_time, "modules": module_rows(inspection)}, indent=1
            )
        )
    else:
        inspection.describe()


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What the user's code prints must not end up in the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@main.command()
@_model
@click.option("--out", type=_PATH, required=True, help="The model repository. Other models in it are left alone.")
@click.option("--name", help="The entry model's name.  [default: the file's stem]")
@_inputs
@click.option(
    "--backend",
    "backends",
    type=click.Choice(BACKENDS),
    multiple=True,
    help="A candidate; repeatable.  [default: all that can run]",
)
@click.option(
    "--precision", "precisions", type=click.Choice(PRECISIONS), multiple=True, help="Let it compete; repeatable."
)
@click.option("--device", default=_DEFAULTS.device, help="Where the graphs run: auto, cpu, cuda or cuda:N.")
@click.option("--strategy", type=click.Choice(STRATEGIES), default=_DEFAULTS.strategy, help="What decides the race.")
@click.option("--latency-budget", type=float, metavar="MS", help="The most that p95 may be.")
@click.option("--rtol", type=float, help="Relative tolerance.  [default: by precision]")
@click.option("--atol", type=float, help="Absolute tolerance.  [default: by precision]")
@click.option(
    "--min-share", type=float, default=_DEFAULTS.min_share, help="The share of the time that makes a module heavy."
)
@_min_depth
@_max_depth
@click.option("--max-batch-size", type=int, help="The most rows in a request.  [default: at least 8]")
@click.option("--layout", type=click.Choice(LAYOUTS), default=_DEFAULTS.layout, help="The kind of entry model.")
@click.option("--concurrency", default="1,8", callback=_client_counts, help="The client counts to tune for and report.")
@click.option(
    "--triton-release", default=_DEFAULTS.triton_release, metavar="YY.MM", help="The release that must load the result."
)
@click.option("--no-perf", is_flag=True, help="Skip perf_analyzer and the searches. Served answers are still checked.")
@click.option("--no-cache", is_flag=True, help="Neither reuse nor keep tuned graphs.")
@click.option("--report-dir", type=_PATH, help="Where the reports go.  [default: beside the repository]")
@_tritonserver
@_perf_analyzer
@reported
def build(
    model: Path,
    out: Path,
    name: str | None,
    inputs: Path | None,
    no_perf: bool,
    no_cache: bool,
    report_dir: Path | None,
    tritonserver: Path | None,
    perf_analyzer: Path | None,
    **tuning: Any,
) -> None:
    """Tune MODEL (a model.py or an ONNX file), write a repository, and prove it on a live Triton."""
    programs = Programs(tritonserver, perf_analyzer)
    options = BuildOptions(
        name or model.stem, out, report_dir or out.parent, TuneOptions(**tuning), not no_perf, not no_cache, programs
    )
    from ..report.terminal import print_summary
    from ..workflow.building import Build
    from ..workflow.loading import loaded, require_file

    require_file(model)
    job = Build(options)
    with loaded(
        model, inputs, ignored=[out, options.report_dir / "report.json", options.report_dir / "report.md"]
    ) as user_model:
        report = job.run(user_model)
    print_summary(report, options.report_dir)


@main.command()
@_repository
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--http-port", type=_PORT, default=8000)
@click.option("--grpc-port", type=_PORT, default=8001)
@click.option("--metrics-port", type=_PORT, default=8002)
@_tritonserver
@reported
def serve(
    repository: Path, host: str, http_port: int, grpc_port: int, metrics_port: int, tritonserver: Path | None
) -> None:
    """Run Triton on REPOSITORY in the foreground, until SIGINT or SIGTERM."""
    from ..validate.server import Ports
    from ..workflow import verifying

    with contextlib.suppress(KeyboardInterrupt):
        verifying.serve(repository, tritonserver, host, Ports(http_port, grpc_port, metrics_port))


@main.command()
@_repository
@click.option("--url", metavar="HOST:PORT", help="The gRPC address of a running server.  [default: start one]")
@_tritonserver
@reported
def verify(repository: Path, url: str | None, tritonserver: Path | None) -> None:
    """Compare served answers with the PyTorch answers stored at build time."""
    from ..report.terminal import describe_validation
    from ..workflow import verifying

    for name, validation, edits in verifying.verify(repository, url and url.removeprefix("grpc://"), tritonserver):
        click.echo("\n  ".join([f"{name}: {describe_validation(validation)}", *edits]))


@main.command()
@_tritonserver
@_perf_analyzer
@reported
def doctor(tritonserver: Path | None, perf_analyzer: Path | None) -> None:
    """Show what this machine can do, and how to get the rest."""
    from ..workflow.doctor import examine

    findings = list(examine(Programs(tritonserver, perf_analyzer)))
    for finding in findings:
        click.echo(f"{'yes' if finding.is_present else 'no':4}{finding.subject:15}{finding.detail}")
    if missing := [finding.subject for finding in findings if finding.is_required]:
        raise MissingError(f"A build needs {' and '.join(missing)}.")
