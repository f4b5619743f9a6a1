"""The glue of an entry whose requests join and leave while others run, or that streams."""

import contextlib
import functools
import os
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...pipeline import Pipeline
from ...specs import Serving
from ...values.merging import answer_alone
from ...values.messages import Request, receive
from ...values.wire import Arrays
from ..bundle import SOURCE_FOLDER
from ..cancellation import Cancelled
from ..glue import Glue
from ..routing import route_modules
from ..streaming import stream
from ..triton_link import TritonLink
from .scheduler import Scheduler
from .shared_state import SharedState
from .tasks import follow_threads


class InterleavingGlue:
    """Takes requests one by one, and answers each when it is done."""

    def __init__(self, pipeline: Pipeline, serving: Serving, folder: Path, link: TritonLink) -> None:
        self._scheduler = Scheduler(link, serving.most_in_flight)
        self._pipeline = route_modules(pipeline, serving, folder, link, self._scheduler.before_call, self._scheduler)
        self._read_state = functools.partial(_read_state, pipeline, folder / SOURCE_FOLDER)
        self._interface = serving.interface
        self._link = link
        self._has_graphs = bool(serving.modules)
        self._glue = Glue(lambda _: self._pipeline, serving.interface, link)

    def serve(self, work: Connection) -> None:
        """Ends the process when the connection closes."""

        def read() -> None:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    self._scheduler.submit(*receive(work))
            os._exit(0)

        threading.Thread(target=read, daemon=True).start()
        follow_threads()
        self._scheduler.run_for_ever(self._answer, self._read_state)

    def _answer(self, number: int, request: Request) -> Arrays | BaseException:
        if not self._interface.streams:
            return self._glue.execute([request])[0]

        def send(response: Arrays) -> None:
            if not self._link.send_response(number, response):
                raise Cancelled
            if not self._has_graphs:
                self._scheduler.pass_turn()

        return answer_alone(request, functools.partial(stream, self._pipeline, self._interface, send))


def _read_state(pipeline: Pipeline, source: Path) -> SharedState:
    spaces: list[dict[str, Any]] = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    return SharedState(pipeline, [s for s in spaces if str(s.get("__file__")).startswith(f"{source}{os.sep}")])
