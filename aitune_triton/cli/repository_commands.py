"""The commands that take a repository."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

import click

from ..errors import CheckFailedError
from ..gateway import DEFAULT_MAX_BODY_MIB, DEFAULT_PORT
from ..records.options import PackageOptions, PerfOptions, Programs, RegressionLimits, require_outside
from .parameters import (
    PATH,
    PORT,
    assignments,
    client_counts,
    entry_option,
    fraction,
    perf_analyzer_option,
    report_dir_option,
    repository_argument,
    tritonserver_option,
    url_option,
)
from .reporting import reported

VERSION = click.IntRange(1)
host_option = click.option("--host", default="127.0.0.1", help="The address to listen on.")
max_body_option = click.option(
    "--max-body-size",
    type=click.IntRange(1, 1024),
    default=DEFAULT_MAX_BODY_MIB,
    metavar="MIB",
    help="The largest request that the gateway takes.",
)


@click.command()
@repository_argument
@host_option
@click.option("--http-port", type=PORT, default=8000)
@click.option("--grpc-port", type=PORT, default=8001)
@click.option("--metrics-port", type=PORT, default=8002)
@click.option("--api-port", type=PORT, help=f"The gateway's.  [default: {DEFAULT_PORT}, if an entry declares an api]")
@max_body_option
@click.option("--watch", is_flag=True, help="Follow the versions that are added, switched and pruned meanwhile.")
@tritonserver_option
@click.argument("triton_flags", nargs=-1, metavar="[-- TRITON_FLAGS]")
@reported
def serve(
    repository: Path,
    host: str,
    http_port: int,
    grpc_port: int,
    metrics_port: int,
    api_port: int | None,
    max_body_size: int,
    watch: bool,
    tritonserver: Path | None,
    triton_flags: tuple[str, ...],
) -> None:
    """Run Triton on REPOSITORY in the foreground, until SIGINT or SIGTERM."""
    from ..server.lifetime import Ports
    from ..workflow import serving

    ports = Ports(http_port, grpc_port, metrics_port)
    options = serving.ServeOptions(host, ports, api_port, max_body_size, tritonserver, triton_flags, watch)
    with contextlib.suppress(KeyboardInterrupt):
        serving.serve(repository, options)


@click.command()
@click.option("--url", required=True, metavar="HOST:PORT", help="The gRPC address of a running Triton.")
@host_option
@click.option("--api-port", type=PORT, default=DEFAULT_PORT)
@max_body_option
@reported
def gateway(url: str, host: str, api_port: int, max_body_size: int) -> None:
    """Serve OpenAI's and Cohere's APIs, and plain JSON, in front of a Triton that is already running."""
    from ..workflow import serving

    serving.serve_gateway(url.removeprefix("grpc://"), host, api_port, max_body_size)


@click.command()
@repository_argument
@click.option(
    "--requests",
    type=click.Path(exists=True, dir_okay=False, path_type=Path, resolve_path=True),
    help="Your own requests, in the JSON of perf_analyzer's --input-data.",
)
@entry_option
@click.option(
    "--model-version", type=VERSION, metavar="N", help="This version, even on standby.  [default: those served]"
)
@url_option
@tritonserver_option
@reported
def verify(
    repository: Path,
    requests: Path | None,
    name: str | None,
    model_version: int | None,
    url: str | None,
    tritonserver: Path | None,
) -> None:
    """Compare served answers with PyTorch's: those stored at build time, or those for your own requests."""
    from ..report import findings
    from ..workflow import verifying

    for manifest, validation in verifying.verify(repository, url, tritonserver, name, model_version, requests):
        click.echo(f"{manifest.name}, version {manifest.version}: {findings.validation(validation)}")
        if requests:
            for refusal in validation.refused:
                click.echo(f"  Refused: {refusal}")


@click.command()
@repository_argument
@entry_option
@click.option("--switch", type=VERSION, metavar="N", help="Make this the version that clients get.")
@click.option("--prune", type=VERSION, metavar="N", multiple=True, help="Delete this version; repeatable.")
@reported
def versions(repository: Path, name: str | None, switch: int | None, prune: tuple[int, ...]) -> None:
    """List the versions of an entry, switch to one, or delete some. A running `serve --watch` follows."""
    from ..emit.switching import describe_versions
    from ..workflow import versioning
    from ..workflow.verifying import choose_entry, entries_named

    if switch or prune:
        versioning.change_versions(repository, choose_entry(repository, name).name, switch, prune)
    for entry in dict.fromkeys(manifest.name for manifest in entries_named(repository, name)):
        for line in describe_versions(repository / entry):
            click.echo(line)


@click.command()
@repository_argument
@entry_option
@url_option
@click.option(
    "--concurrency", callback=client_counts, help="Client counts, as in 1,8.  [default: those measured before]"
)
@click.option(
    "--baseline",
    type=click.Path(exists=True, dir_okay=False, path_type=Path, resolve_path=True),
    help="An earlier report.json to compare with.",
)
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True),
    help="A repository to compare with, in alternating rounds.",
)
@click.option("--max-regression", default="10%", callback=fraction, help="How much worse throughput or p95 may be.")
@click.option("--max-p99", type=float, metavar="MS", help="The most that p99 may be, at any load.")
@click.option("--min-throughput", type=float, help="The least inferences a second, at the best load.")
@click.option("--max-time", type=float, default=PerfOptions.max_time, metavar="SECONDS", help="For one measurement.")
@click.option(
    "--junit", type=click.Path(dir_okay=False, path_type=Path, resolve_path=True), help="Write the checks as JUnit XML."
)
@report_dir_option
@tritonserver_option
@perf_analyzer_option
@reported
def perf(
    repository: Path,
    report_dir: Path | None,
    max_regression: float,
    max_p99: float | None,
    min_throughput: float | None,
    tritonserver: Path | None,
    perf_analyzer: Path | None,
    **given: Any,
) -> None:
    """Measure REPOSITORY with perf_analyzer, write the reports, and fail on a regression."""
    limits, programs = RegressionLimits(max_regression, max_p99, min_throughput), Programs(tritonserver, perf_analyzer)
    options = PerfOptions(report_dir or repository.parent, limits=limits, programs=programs, **given)
    require_outside(options.report_dir, repository, "--report-dir")
    from ..report.terminal import print_measurement, progress_bar
    from ..workflow.measuring import Measurement

    job = Measurement(repository, options, progress_bar)
    report = job.run()
    print_measurement(report, job.report_file)
    if report.failure:
        raise CheckFailedError(report.failure)


@click.command()
@repository_argument
@click.option("--out", type=PATH, required=True, help="The folder for the deployment files.")
@entry_option
@click.option("--image", help="What the built image is called.  [default: NAME-triton:VERSION]")
@click.option("--namespace", help="For the Kubernetes and KServe files.")
@click.option(
    "--env",
    "environment",
    metavar="NAME=VALUE",
    multiple=True,
    callback=assignments,
    help="A variable of the container; repeatable.",
)
@click.option("--extra-index-url", metavar="URL", help="A further index for pip, such as that of your own packages.")
@reported
def package(repository: Path, out: Path, **given: Any) -> None:
    """Write a Dockerfile, pinned requirements, Compose, Kubernetes and KServe files, and a client."""
    options = PackageOptions(out, **given)
    from ..workflow import packaging

    deployment = packaging.package(repository, options)
    for warning in deployment.warnings:
        click.echo(f"Warning: {warning}", err=True)
    for line in deployment.samples:
        click.echo(f"In the image, {line}.")
    click.echo("The image holds no other sample, but for any that your code itself contains.")
    click.echo(f"Start it: docker compose --file {shlex.quote(str(out / 'compose.yaml'))} up --build")
    for client in deployment.clients:
        click.echo(f"Call it: python {shlex.quote(str(client))}")
