"""Starts the worker, and replaces it when it dies or hangs."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from ..values.messages import Ask, Failure, Request, receive, send
from ..values.wire import Arrays

PYTHON_VARIABLE = "AITUNE_TRITON_PYTHON"
"""Names the interpreter that has the model's packages. Without it, Triton's own has to have them."""

Services = dict[Ask, Callable[..., Any]]
_SECONDS_BETWEEN_LOOKS = 1
# Most Linux systems give huge pages only to a process that asks for them.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class WorkerLostError(RuntimeError):
    """The worker has ended, or was ended, in the middle of its work."""


class Worker:
    """One process. It is loading when this is made, and `wait_until_loaded` says how that went."""

    def __init__(self, folder: Path) -> None:
        (self._work, their_work), (self._link, their_link) = Pipe(), Pipe()
        descriptors = (their_work.fileno(), their_link.fileno())
        python = os.environ.get(PYTHON_VARIABLE) or sys.executable
        # From its own folder, so that the copy of the runtime there wins over an installed release.
        command = [python, "-X", "utf8", "-B", "-u", "-m", "aitune_triton.runtime.worker.worker"]
        command += map(str, (os.getppid(), *descriptors))
        environment = _HUGE_PAGES | os.environ
        with their_work, their_link:
            self._process = subprocess.Popen(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, pass_fds=descriptors
            )
        self._is_loaded = False
        self._arrivals = select.poll()
        self._arrivals.register(self._link, select.POLLIN)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_loaded(self, services: Services) -> None:
        for failure in () if self._is_loaded else self._serve(services, float("inf")):
            assert isinstance(failure, Failure)
            self.stop()
            raise WorkerLostError(f"the model did not load: {failure.message}")
        self._is_loaded = True

    def execute(self, requests: Sequence[Request], services: Services, seconds: float) -> list[Arrays | Failure]:
        try:
            send(self._work, requests)
        except ConnectionError:
            raise self._lost() from None
        return self._serve(services, seconds)

    def hand_on(self, number: int, request: Request) -> None:
        """To a worker that interleaves. It answers by that number."""
        send(self._work, (number, request))

    def end_as_hung(self, seconds: float) -> WorkerLostError:
        self.stop()
        return WorkerLostError(f"the model's code ran past its time limit of {seconds:g} s")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._work.close()
        self._link.close()

    def serve_next(self, services: Services) -> list[Arrays | Failure] | None:
        """Does what the worker asks next, if it does so soon. Returns the outcomes of a batch that it has finished."""
        if not self._arrivals.poll(_SECONDS_BETWEEN_LOOKS * 1000):
            if self.is_alive:  # A child that it forked may keep the connection open after its death.
                return None
            raise self._lost()
        try:
            ask, *arguments = receive(self._link)
            if ask == Ask.FINISH:
                outcomes, counts = arguments
                services[ask](counts)
                return list(outcomes)
            reply = services[ask](*arguments)
            if ask not in (Ask.LOG_WARNING, Ask.ANSWER):
                send(self._link, reply)
        except (EOFError, ConnectionError):
            raise self._lost() from None
        return None

    def _serve(self, services: Services, seconds: float) -> list[Arrays | Failure]:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if (outcomes := self.serve_next(services)) is not None:
                return outcomes
        raise self.end_as_hung(seconds)

    def _lost(self) -> WorkerLostError:
        self.stop()
        return WorkerLostError(f"the process of the model's code ended (status {self._process.returncode})")
