"""Starts and ends the worker's process, and talks to it without ever waiting for it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..values.board import Board
from ..values.messages import encode, receive

PYTHON_VARIABLE = "AITUNE_TRITON_PYTHON"
"""Names the interpreter that has the model's packages. Without it, Triton's own has to have them."""

# Most Linux systems give huge pages only to a process that asks for them.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class WorkerLostError(RuntimeError):
    """The worker has ended, or has to be ended, in the middle of its work."""


class WorkerProcess:
    """One process, with all that it starts. It is loading when this is made."""

    def __init__(self, folder: Path, slots: int, time_limit: float, copies_weights: bool) -> None:
        self.board = Board.create(slots)
        self.started_at = time.monotonic()
        self.is_loaded = False
        self.connection, their_end = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        descriptors = (their_end.fileno(), self.board.descriptor, their_lifeline)
        python = os.environ.get(PYTHON_VARIABLE) or sys.executable
        # From its own folder, so that the copy of the runtime there wins over an installed release.
        command = [python, "-X", "utf8", "-B", "-u", "-m", "aitune_triton.runtime.worker.worker"]
        with their_end:
            self._process = subprocess.Popen(
                [*command, *map(str, (*descriptors, time_limit, copies_weights))],
                cwd=folder,
                env=_HUGE_PAGES | os.environ,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        os.close(their_lifeline)
        self._lock = threading.Lock()
        self._unsent = 0
        self._slow_sender = ThreadPoolExecutor(1)

    @property
    def has_ended(self) -> bool:
        """Tells whether the process is gone. A child that it forked may keep the connection open all the same."""
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    @property
    def was_killed(self) -> bool:
        """Tells whether a signal has ended the process."""
        return (self._process.returncode or 0) < 0

    def send(self, *message: Any) -> None:
        """Sends a message. What does not fit into the connection at once is left to another thread."""
        frame = encode(message)
        with self._lock, contextlib.suppress(OSError):  # Its end is noticed where messages are received.
            if self._process.returncode is not None:
                return
            if not self._unsent:
                with contextlib.suppress(BlockingIOError):
                    frame = frame[self.connection.send(frame, socket.MSG_DONTWAIT) :]
            if frame:
                self._unsent += 1
                self._slow_sender.submit(self._send_rest, frame)

    def receive(self) -> Any:
        try:
            return receive(self.connection)
        except (EOFError, ConnectionError):
            raise self.lost() from None

    def lost(self) -> WorkerLostError:
        """Returns the error for a process that has ended by itself."""
        self.kill()
        return WorkerLostError(f"the process of the model's code ended (status {self._process.returncode})")

    def kill(self) -> None:
        """Ends the process and its children. The board can still be read."""
        with self._lock:
            if self._process.returncode is not None:
                return
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        os.close(self._lifeline)
        self.connection.shutdown(socket.SHUT_RDWR)
        self._slow_sender.shutdown(cancel_futures=True)

    def close(self) -> None:
        self.kill()
        self.connection.close()
        self.board.close()

    def _send_rest(self, frame: memoryview) -> None:
        with contextlib.suppress(OSError):
            self.connection.sendall(frame)
        with self._lock:
            self._unsent -= 1
