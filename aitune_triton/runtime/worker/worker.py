"""The process that runs the user's code, with the user's own packages.

`worker.py CONNECTION BOARD LIFELINE TIME_LIMIT COPIES_WEIGHTS` starts in the model's folder, as the leader of its own
process group. The first three are descriptors.
"""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..graphs.spare_memory import SPARE_MEMORY
from ..specs import SERVING_FILE, Serving
from ..threads import OUR_THREAD, follow_threads
from ..values.board import Board
from ..values.messages import ToWorker, receive
from ..values.storage import read_json
from .mapped_weights import release_pages_of
from .relay_link import RelayLink

if TYPE_CHECKING:
    from .assembly import Runtime

_TICK_SECONDS = 0.05
_IDLE_SECONDS_BEFORE_TRIM = 1


def _load(folder: Path, link: RelayLink, board: Board, time_limit: float, copies_weights: bool) -> "Runtime":
    serving = read_json(folder / SERVING_FILE, Serving)
    if serving.python not in (None, python := "{}.{}".format(*sys.version_info)):
        raise RuntimeError(f"this model holds code compiled by Python {serving.python}; build it with {python}")
    if serving.threads:  # Libraries read these when they are imported.
        for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
            os.environ.setdefault(variable, str(serving.threads))

    from ..graphs.gpu_settings import set_up_worker
    from ..state.cells import count_writes_through_data
    from .assembly import assemble
    from .bundle import SAVED_FILE, load_pipeline

    pipeline = load_pipeline(folder, serving, serving.weights_on_host)
    set_up_worker(serving.device)
    count_writes_through_data()
    follow_threads()
    SPARE_MEMORY.keep()
    runtime = assemble(pipeline, serving, folder, link, board, time_limit, copies_weights)
    release_pages_of(folder / SAVED_FILE)
    return runtime


def _listen(connection: socket.socket, link: RelayLink, runtime: "Runtime") -> None:
    """Hands on the relay's messages, and keeps the time, until the relay closes the connection."""
    handlers: dict[ToWorker, Callable[..., None]] = {
        ToWorker.REQUEST: runtime.turns.submit,
        ToWorker.CANCEL: runtime.turns.cancel,
        ToWorker.END_SEQUENCE: runtime.end_sequence,
        ToWorker.MODEL_ANSWERED: link.on_model_answered,
    }
    arrivals = select.poll()
    arrivals.register(connection, select.POLLIN)
    next_tick, trim_at = 0.0, None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if arrivals.poll(_TICK_SECONDS * 1000):
                kind, *arguments = receive(connection)
                handlers[kind](*arguments)
                del arguments
                trim_at = time.monotonic() + _IDLE_SECONDS_BEFORE_TRIM
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS / 2
                runtime.tick(now)
                SPARE_MEMORY.release_unused(now, runtime.turns.free_bytes)
            if not runtime.turns.is_idle:
                trim_at = now + _IDLE_SECONDS_BEFORE_TRIM
            elif trim_at and now > trim_at:
                trim_at = None
                _give_memory_back()


def _give_memory_back() -> None:
    """Returns freed memory to the system.

    The C library keeps what a large request has freed, for as long as the process lives.
    """
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _end_with_the_relay(lifeline: int) -> None:
    """Starts a shell that kills this process group when the relay's end of a pipe closes, however that happens."""
    subprocess.Popen(["/bin/sh", "-c", "trap '' INT TERM; read _; kill -9 0"], stdin=lifeline)
    os.close(lifeline)


def _exit_on_our_own_errors(arguments: threading.ExceptHookArgs) -> None:
    """Ends the worker if one of our threads fails. Its turn would never be passed on; the relay starts a new worker."""
    threading.__excepthook__(arguments)
    if arguments.thread is not None and arguments.thread.name == OUR_THREAD:
        os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Triton finishes the requests that it has accepted, and then ends us.
    signal.signal(signal.SIGTERM, lambda *_: None)
    own_end, board, lifeline = map(int, sys.argv[1:4])
    _end_with_the_relay(lifeline)
    for descriptor in (own_end, board):
        os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=own_end)
    link = RelayLink(connection)
    gc.disable()
    try:
        runtime = _load(Path.cwd(), link, Board(board), float(sys.argv[4]), sys.argv[5] == "True")
    except Exception as error:
        traceback.print_exc()
        link.report_loaded(error)
        return
    gc.collect()
    gc.freeze()  # Or a request would now and then wait while all of PyTorch is looked over.
    gc.enable()
    link.report_loaded(None)

    def listen() -> None:
        _listen(connection, link, runtime)
        os._exit(0)

    threading.excepthook = _exit_on_our_own_errors
    threading.Thread(target=listen, name=OUR_THREAD, daemon=True).start()
    runtime.turns.serve()


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # A thread of the user's code must not keep the model in memory.
