"""The `aitune-triton` command."""

from pathlib import Path

import click

from .. import __version__
from ..errors import MissingError
from ..records.options import Programs
from .model_commands import build, init, inspect
from .parameters import perf_analyzer_option, tritonserver_option
from .reporting import reported
from .repository_commands import gateway, package, perf, serve, verify, versions


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(__version__, prog_name="aitune-triton")
def main() -> None:
    """Turn a PyTorch model into a tuned, validated Triton model repository.

    Exit codes: 0 done; 1 a check failed; 2 bad usage or a bad model; 3 something is missing on this machine.
    """


@click.command()
@tritonserver_option
@perf_analyzer_option
@reported
def doctor(tritonserver: Path | None, perf_analyzer: Path | None) -> None:
    """Show what this machine can do, and how to get the rest."""
    from ..workflow.doctor import examine

    findings = list(examine(Programs(tritonserver, perf_analyzer)))
    for finding in findings:
        click.echo(f"{'yes' if finding.is_present else 'no':4}{finding.subject:15}{finding.detail}")
    if missing := [finding.subject for finding in findings if finding.is_required]:
        raise MissingError(f"A build needs {' and '.join(missing)}.")


for command in (init, inspect, build, serve, gateway, verify, versions, perf, package, doctor):
    main.add_command(command)
