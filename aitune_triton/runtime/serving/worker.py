"""The process that runs the user's code, with the user's own packages: `worker.py WORK_DESCRIPTOR LINK_DESCRIPTOR`.

It starts in the model's folder, and ends when Triton's process closes the connection.
"""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

from ..specs import SERVING_FILE, Role, Serving
from ..values.refusal import RefusedError
from ..values.storage import read_json
from ..values.wire import Arrays
from .messages import Failure, Request, receive
from .triton_link import TritonLink


class Job(Protocol):
    """What a Python model does in its role."""

    def execute(self, requests: Sequence[Request]) -> Sequence[Arrays | BaseException]: ...


def _load(folder: Path, link: TritonLink) -> Job:
    serving = read_json(folder / SERVING_FILE, Serving)
    if serving.python not in (None, python := "{}.{}".format(*sys.version_info)):
        raise RuntimeError(f"this model holds code compiled by Python {serving.python}; build it with {python}")
    if serving.threads:  # Libraries read these when they are imported.
        for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
            os.environ.setdefault(variable, str(serving.threads))

    from .bundle import load_pipeline
    from .ensemble_steps import Postprocess, Preprocess
    from .glue import Glue
    from .routing import route_modules
    from .streaming import Streamer

    pipeline = load_pipeline(folder, serving)
    if serving.role != Role.GLUE:
        return (Preprocess if serving.role == Role.PREPROCESS else Postprocess)(pipeline, serving, link)
    return (Streamer if serving.interface.streams else Glue)(
        lambda before_call: route_modules(pipeline, serving, folder, link, before_call), serving.interface, link
    )


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Triton finishes the requests that it has accepted, and then ends us.
    signal.signal(signal.SIGTERM, lambda *_: None)
    descriptors = list(map(int, sys.argv[1:]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    work, link = Connection(descriptors[0]), TritonLink(Connection(descriptors[1]))
    try:
        job = _load(Path.cwd(), link)
    except Exception as error:
        traceback.print_exc()
        link.finish([Failure.of(error)])
        return
    link.finish([])
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            outcomes = job.execute(receive(work))
            for refusal in (item for item in outcomes if isinstance(item, RefusedError)):
                link.tally.add_refusal(refusal)
            link.finish([Failure.of(item) if isinstance(item, BaseException) else item for item in outcomes])


if __name__ == "__main__":
    main()
    os._exit(0)  # A thread of the user's code must not keep the model in memory.
