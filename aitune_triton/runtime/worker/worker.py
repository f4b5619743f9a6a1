"""The process that runs the user's code, with the user's own packages.

`worker.py SERVER_ID WORK_DESCRIPTOR LINK_DESCRIPTOR` starts in the model's folder, and ends when Triton's process
closes the connection.
"""

import contextlib
import functools
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

from ..specs import SERVING_FILE, Role, Serving
from ..values.messages import Request, receive
from ..values.storage import read_json
from ..values.wire import Arrays
from .triton_link import TritonLink


class Job(Protocol):
    """What a Python model does in its role."""

    def execute(self, requests: Sequence[Request]) -> Sequence[Arrays | BaseException]: ...


def _load(folder: Path, link: TritonLink, server_id: int) -> Callable[[Connection], None]:
    """The function that serves the work which comes through a connection."""
    serving = read_json(folder / SERVING_FILE, Serving)
    if serving.python not in (None, python := "{}.{}".format(*sys.version_info)):
        raise RuntimeError(f"this model holds code compiled by Python {serving.python}; build it with {python}")
    if serving.threads:  # Libraries read these when they are imported.
        for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
            os.environ.setdefault(variable, str(serving.threads))

    from ..graphs.gpu_settings import set_up_worker
    from .bundle import load_pipeline
    from .ensemble_steps import Postprocess, Preprocess
    from .glue import Glue
    from .interleaving.glue import InterleavingGlue
    from .occupancy import Occupancy
    from .routing import route_modules

    pipeline = load_pipeline(folder, serving, serving.weights_on_host)
    set_up_worker(serving.device)
    if serving.most_in_flight:
        return InterleavingGlue(pipeline, serving, folder, link).serve
    occupancy = Occupancy(server_id) if serving.graph_threads_alone else None
    if serving.role == Role.GLUE:
        route = functools.partial(route_modules, pipeline, serving, folder, link, occupancy=occupancy)
        job: Job = Glue(route, serving.interface, link)
    else:
        job = (Preprocess if serving.role == Role.PREPROCESS else Postprocess)(pipeline, serving, link)
    execute = occupancy.at_work()(job.execute) if occupancy else job.execute
    return functools.partial(_serve_batches, execute, link)


def _serve_batches(
    execute: Callable[[Sequence[Request]], Sequence[Arrays | BaseException]], link: TritonLink, work: Connection
) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            link.finish(execute(receive(work)))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Triton finishes the requests that it has accepted, and then ends us.
    signal.signal(signal.SIGTERM, lambda *_: None)
    server_id, *descriptors = map(int, sys.argv[1:])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    work, link = Connection(descriptors[0]), TritonLink(Connection(descriptors[1]))
    gc.disable()
    try:
        serve = _load(Path.cwd(), link, server_id)
    except Exception as error:
        traceback.print_exc()
        link.finish([error])
        return
    gc.collect()
    gc.freeze()  # Or a request would now and then wait while all of PyTorch is looked over.
    gc.enable()
    link.finish([])
    serve(work)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # A thread of the user's code must not keep the model in memory.
