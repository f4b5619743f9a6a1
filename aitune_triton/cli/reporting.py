"""Errors and exit codes, the same for every command."""

import functools
import gc
import logging
import signal
import sys
from collections.abc import Callable
from typing import Any

import click

from ..errors import AituneError, MissingError, storage_fault, summarize
from .progress import show_messages


class _Terminated(KeyboardInterrupt):
    """Unwinds like Ctrl-C, so that servers stop and temporary folders go."""


def _terminate(*_: object) -> None:
    raise _Terminated


def reported(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that it takes `--debug`, and ends with a message and an exit code on an error or a signal."""

    @click.option("--debug", is_flag=True, help="Log each step, and show our own tracebacks.")
    @functools.wraps(command)
    def run(debug: bool, **arguments: Any) -> None:
        """Sets up logging and signals, runs the command, and turns what it raises into an exit code."""
        show_messages(debug)
        gc.set_threshold(50_000)  # At Python's default, a tenth of a build goes into looking over imported code.
        signal.signal(signal.SIGTERM, _terminate)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits "ignore".
        try:
            command(**arguments)
        except KeyboardInterrupt as interrupt:
            click.echo("Stopped.", err=True)
            sys.exit(128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT))
        except Exception as error:
            if debug:
                logging.getLogger(__name__).exception("The command failed")
            if isinstance(error, AituneError):
                message, code = str(error), error.exit_code
            elif isinstance(error, OSError):
                message, code = f"{error}. Check the path, its permissions and the free space.", MissingError.exit_code
            elif fault := storage_fault(error):
                message, code = str(fault), fault.exit_code
            else:
                message, code = f"{summarize(error)}\nThis is a fault in aitune-triton; --debug shows where.", 1
            click.echo(f"Error: {message}", err=True)
            sys.exit(code)

    return run
