"""Follows a page of the manual as a reader does: saves its files, types its commands, and compares what they print."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import with_an_empty_cache

_SECONDS_TO_START = 300
_NUMBER = re.compile(r"-?\d[\d.,]*(e-?\d+)?")
# By how a command starts, why it is not run here.
_NOT_RUN = {
    "docker ": "it needs Docker",
    "pip ": "it would change this environment",
    "make ": "it runs in the checkout",
    ".venv/bin/python -m benchmarks": "it is a benchmark of its own",
}


@dataclass(frozen=True)
class Command:
    """A command line, with the lines of output that the page shows."""

    text: str
    shown: tuple[str, ...] = ()


class Reader(contextlib.AbstractContextManager):
    """Works in one folder. A server that a command starts runs until the next one does, or until this is left."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.problems: list[str] = []
        self._server: subprocess.Popen[bytes] | None = None
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._environment = with_an_empty_cache(folder.with_name("cache")) | {"PATH": path}

    def __exit__(self, *_: object) -> None:
        self._stop_server()

    def follow(self, language: str, block: str) -> None:
        """Does what one block of code asks for. Python is saved if it names its file, and run if it is a client."""
        if language == "python" and (named := re.match(r"# (\S+\.py)\n", block)):
            self.save(named[1], block)
        elif language == "python" and "127.0.0.1" in block:
            self.run(Command(f"python -c {shlex.quote(block)}"))
        elif language in ("sh", "bash", "console"):
            for command in _commands_in(language, block):
                self.run(command)

    def save(self, name: str, content: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(content)

    def run(self, command: Command) -> None:
        text, title = command.text.removeprefix(".venv/bin/"), command.text.splitlines()[0][:110]
        if reason := next((why for start, why in _NOT_RUN.items() if command.text.startswith(start)), None):
            print(f"  not run, as {reason}: {title}", flush=True)
            return
        is_right, said = self._serve(text) if text.startswith("aitune-triton serve") else self._finish(text)
        missing = [line for line in command.shown if _outline(line) not in _outline(said)]
        print(f"  {'ran' if is_right and not missing else 'FAILED'}: {title}", flush=True)
        if missing or not is_right:
            self.problems.append(f"$ {text}\nNot printed: {missing}\n{said[-3000:]}")

    def _finish(self, text: str) -> tuple[bool, str]:
        text = re.sub(r"^curl (?!-s )", "curl --fail-with-body ", text)  # A page that shows an error uses -s.
        done = subprocess.run(
            text, shell=True, cwd=self.folder, env=self._environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return done.returncode == 0, done.stdout.decode(errors="replace")

    def _serve(self, text: str) -> tuple[bool, str]:
        self._stop_server()
        log, deadline = self.folder.with_suffix(".log"), time.monotonic() + _SECONDS_TO_START
        words = [word for word in shlex.split(text, comments=True) if word != "&"]
        with log.open("w") as sink:
            self._server = subprocess.Popen(words, cwd=self.folder, env=self._environment, stdout=sink, stderr=sink)
        while "Ready" not in log.read_text() and self._server.poll() is None and time.monotonic() < deadline:
            time.sleep(0.5)
        time.sleep(1)  # More lines follow that one.
        return "Ready" in log.read_text(), log.read_text()

    def _stop_server(self) -> None:
        if self._server:
            self._server.terminate()
            self._server.wait()


def _commands_in(language: str, block: str) -> Iterator[Command]:
    if language != "console":
        yield from map(Command, re.split(r"\n(?! )", block.strip()))
        return
    for part in re.split(r"(?m)^\$ ", block)[1:]:
        text, *shown = part.splitlines()
        yield Command(text, tuple(line for line in shown if line != "..."))


def _outline(text: str) -> str:
    """Drops what differs from run to run: numbers, and the spaces that line them up."""
    return "".join(_NUMBER.sub("", text).split())
