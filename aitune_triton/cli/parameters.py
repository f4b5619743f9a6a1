"""The arguments and options that commands share."""

from pathlib import Path

import click

from ..errors import BadInputError
from ..hub.request import HUB_PREFIX, HubModel, HubTask
from ..records.options import TuneOptions

DEFAULTS = TuneOptions()
PATH = click.Path(path_type=Path, resolve_path=True)
PORT = click.IntRange(1, 65535)


def client_counts(_: object, __: object, text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(sorted({int(count) for count in text.split(",")}))
    except ValueError:
        raise click.BadParameter("give whole numbers between commas, such as 1,8") from None


def fraction(_: object, __: object, text: str) -> float:
    """Reads a percentage.

    10%, 10 and 0.1 are the same: a bare number is a fraction below 1, and a percentage from there.
    """
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        raise click.BadParameter("give a percentage, such as 10%") from None
    return number / 100 if text.endswith("%") or number >= 1 else number


def assignments(_: object, __: object, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    if not all(name.isidentifier() and sign for name, sign, _ in pairs):
        raise click.BadParameter("give NAME=VALUE, such as checkpoint=prod.pt")
    return {name: value for name, _, value in pairs}


def _program(_: object, __: object, text: str | None) -> Path | None:
    return None if text is None else Path(text).absolute() if "/" in text else Path(text)


def model_from(text: str, task: str | None, trust_remote_code: bool) -> Path | HubModel:
    """Reads the MODEL argument: a file, a checkpoint's folder, or a checkpoint's name on the hub."""
    name = text.removeprefix(HUB_PREFIX)
    path = Path(name)
    is_folder = bool(name) and path.is_dir()
    if is_folder or text.startswith(HUB_PREFIX):
        return HubModel(path.resolve() if is_folder else name, HubTask(task) if task else None, trust_remote_code)
    if task or trust_remote_code:
        raise BadInputError("--task and --trust-remote-code are for hf:ORG/NAME, or for a checkpoint's folder.")
    return path.parent.resolve() / path.name


model_argument = click.argument("model")
task_option = click.option(
    "--task",
    type=click.Choice(list(map(str, HubTask))),
    help="What a checkpoint is served for.  [default: by its files]",
)
trust_option = click.option("--trust-remote-code", is_flag=True, help="Let a checkpoint run its own Python.")
repository_argument = click.argument(
    "repository", type=click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True)
)
inputs_option = click.option(
    "--inputs",
    type=click.Path(exists=True, dir_okay=False, path_type=Path, resolve_path=True),
    help="Samples for an ONNX file (.npz).",
)
set_option = click.option(
    "--set",
    "load_arguments",
    metavar="NAME=VALUE",
    multiple=True,
    callback=assignments,
    help="An argument of load_model(); repeatable.",
)
min_depth_option = click.option(
    "--min-depth", type=click.IntRange(0), default=DEFAULTS.min_depth, help="The root is at depth 0."
)
max_depth_option = click.option(
    "--max-depth", type=click.IntRange(0), default=DEFAULTS.max_depth, help="Look no deeper than this."
)
tritonserver_option = click.option("--tritonserver", callback=_program, metavar="PATH", help="The server to use.")
perf_analyzer_option = click.option(
    "--perf-analyzer", callback=_program, metavar="PATH", help="The perf_analyzer to use."
)
report_dir_option = click.option(
    "--report-dir", type=PATH, help="Where the reports go.  [default: beside the repository]"
)
entry_option = click.option("--name", help="The entry model, if the repository holds several.")
url_option = click.option(
    "--url",
    metavar="HOST:PORT",
    callback=lambda _, __, url: url and url.removeprefix("grpc://"),
    help="The gRPC address of a running server.  [default: start one]",
)
