"""The commands that take a model."""

import contextlib
import importlib
import json
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ..backends.precisions import PRECISIONS
from ..backends.table import BACKENDS
from ..errors import BadInputError
from ..host.devices import hide_gpus
from ..host.machine import threads_that_sleep
from ..records.options import PYTORCH, BuildOptions, Layout, Programs, Strategy, TuneOptions
from .parameters import (
    DEFAULTS,
    PATH,
    client_counts,
    inputs_option,
    max_depth_option,
    min_depth_option,
    model_argument,
    model_from,
    perf_analyzer_option,
    report_dir_option,
    set_option,
    task_option,
    tritonserver_option,
    trust_option,
)
from .progress import timed_progress
from .reporting import reported

logger = logging.getLogger(__name__)


@click.command()
@model_argument
@inputs_option
@task_option
@trust_option
@set_option
@min_depth_option
@max_depth_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@reported
def inspect(
    model: str,
    inputs: Path | None,
    task: str | None,
    trust_remote_code: bool,
    load_arguments: dict[str, str],
    min_depth: int,
    max_depth: int,
    as_json: bool,
) -> None:
    """Show the modules that run, and their share of the time."""
    TuneOptions(min_depth=min_depth, max_depth=max_depth)
    given = model_from(model, task, trust_remote_code)
    from ..records.inspection import module_rows
    from ..workflow.loading import inspect_samples, loaded

    with _stdout_to_stderr(), loaded(given, inputs, arguments=load_arguments) as user_model:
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
    """Sends stdout to stderr within the block, so that what the user's code prints does not end up in the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@click.command()
@model_argument
@click.option("--out", type=PATH, required=True, help="The model repository. Other models in it are left alone.")
@click.option("--name", help="The entry model's name.  [default: the file's stem, or the checkpoint's name]")
@inputs_option
@task_option
@trust_option
@set_option
@click.option(
    "--backend",
    "backends",
    type=click.Choice([PYTORCH, *(backend.name for backend in BACKENDS)]),
    multiple=True,
    help="A candidate; repeatable.  [default: all that can run]",
)
@click.option(
    "--precision", "precisions", type=click.Choice(PRECISIONS), multiple=True, help="Let it compete; repeatable."
)
@click.option("--device", default=DEFAULTS.device, help="Of the graphs: cpu, cuda, cuda:N, or auto for the model's.")
@click.option(
    "--strategy",
    type=click.Choice(list(map(str, Strategy))),
    default=str(DEFAULTS.strategy),
    help="What decides the race.",
)
@click.option("--latency-budget", type=float, metavar="MS", help="The most that p95 may be.")
@click.option("--rtol", type=float, help="Relative tolerance.  [default: by precision]")
@click.option("--atol", type=float, help="Absolute tolerance.  [default: by precision]")
@click.option(
    "--min-share", type=float, default=DEFAULTS.min_share, help="The share of the time that makes a module heavy."
)
@min_depth_option
@max_depth_option
@click.option(
    "--max-batch-size", type=int, help="The most rows in a request.  [default: 1024 where rows are independent]"
)
@click.option(
    "--layout", type=click.Choice(list(map(str, Layout))), default=str(DEFAULTS.layout), help="The kind of entry model."
)
@click.option("--concurrency", default="1,8", callback=client_counts, help="The client counts to tune for and report.")
@click.option(
    "--triton-release", default=DEFAULTS.triton_release, metavar="YY.MM", help="The release that must load the result."
)
@click.option(
    "--tune-time",
    type=float,
    default=DEFAULTS.tune_time,
    metavar="SECONDS",
    help="After which no further module or candidate is tried.",
)
@click.option(
    "--search-time",
    type=float,
    default=BuildOptions.search_time,
    metavar="SECONDS",
    help="For trying other server settings than the usual ones.",
)
@click.option(
    "--time-limit",
    type=float,
    default=BuildOptions.time_limit,
    metavar="SECONDS",
    help="After which a served request counts as hung.",
)
@click.option(
    "--max-queue", type=int, default=BuildOptions.max_queue, help="Requests that may wait, however long; 0: any."
)
@click.option("--instances", type=int, help="Of each model.  [default: 1]")
@click.option("--model-version", type=int, help="Add or replace this version, and keep the others.")
@click.option("--no-perf", is_flag=True, help="Skip perf_analyzer and the searches. Served answers are still checked.")
@click.option("--no-cache", is_flag=True, help="Neither reuse nor keep tuned graphs.")
@report_dir_option
@tritonserver_option
@perf_analyzer_option
@reported
def build(
    model: str,
    out: Path,
    name: str | None,
    inputs: Path | None,
    task: str | None,
    trust_remote_code: bool,
    load_arguments: dict[str, str],
    no_perf: bool,
    no_cache: bool,
    search_time: float,
    time_limit: float,
    max_queue: int | None,
    instances: int | None,
    model_version: int | None,
    report_dir: Path | None,
    tritonserver: Path | None,
    perf_analyzer: Path | None,
    **tuning: Any,
) -> None:
    """Tune MODEL, write a repository, and prove it on a live Triton.

    MODEL is a model.py, an ONNX file, hf:ORG/NAME, or the folder of a Hugging Face checkpoint.
    """
    given = model_from(model, task, trust_remote_code)
    programs = Programs(tritonserver, perf_analyzer)
    options = BuildOptions(
        name or (given.stem if isinstance(given, Path) else given.entry_name),
        out,
        report_dir or out.parent,
        TuneOptions(**tuning),
        not no_perf,
        not no_cache,
        programs,
        search_time,
        model_version,
        time_limit,
        max_queue,
        instances,
    )
    with timed_progress():
        logger.info("Loading PyTorch and the model")
        with threads_that_sleep():
            importlib.import_module("torch")
        from ..report.files import REPORT_FILES
        from ..report.terminal import print_build
        from ..workflow.building import Build
        from ..workflow.loading import loaded, require_file

        if isinstance(given, Path):
            require_file(given)
        if options.tuning.device == "cpu":
            hide_gpus()  # Or a load_model() that takes a GPU where it finds one would tie the repository to it.
        job = Build(options, BACKENDS)
        ignored = [out, *(options.report_dir / file for file in REPORT_FILES)]
        with loaded(given, inputs, ignored, load_arguments) as user_model:
            report = job.run(user_model)
    print_build(report, job.report_file)
    if name is None and options.name == "model":
        click.echo("The entry is named 'model'. --name gives it a name of its own.")


@click.command()
@model_argument
@click.option("--out", type=click.Path(path_type=Path), default="model.py", help="The file to write.")
@task_option
@trust_option
@reported
def init(model: str, out: Path, task: str | None, trust_remote_code: bool) -> None:
    """Write the model.py that `build MODEL` would use, for you to edit.

    MODEL is hf:ORG/NAME, or the folder of a Hugging Face checkpoint.
    """
    given = model_from(model, task, trust_remote_code)
    if isinstance(given, Path):
        raise BadInputError(f"There is no folder {given}. Give hf:ORG/NAME, or a checkpoint's folder.")
    from ..hub.model_source import model_source

    source = model_source(given)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(source)
    except FileExistsError:
        raise BadInputError(f"{out} exists. Move it, or name another file with --out.") from None
    command = ["aitune-triton", "build", str(out), "--name", given.entry_name, "--out", "model_repository"]
    click.echo(f"Wrote {out}. Build it: {shlex.join(command)}")
