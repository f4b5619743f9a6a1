"""The half that runs in Triton's Python process, which has only NumPy."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from ...runtime.relay.exchange import as_response, read_request
from ...runtime.values.messages import encode, receive


class ForwardingModel:
    """A Triton model whose requests a child process answers."""

    command: Sequence[bytes]
    """Starts `graph_process.py` for one backend."""

    def initialize(self, args: dict[str, str]) -> None:
        self._connection, their_end = socket.socketpair()
        with their_end:
            command = [*self.command, b"%d" % their_end.fileno()]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[their_end.fileno()])
        gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        try:
            failure = self._ask((json.loads(args["model_config"]), os.fsencode(pb_utils.get_model_dir()), gpu))
        except (EOFError, ConnectionError):
            raise RuntimeError(f"the graph's process ended while it loaded (status {self._process.wait()})") from None
        if failure:
            self.finalize()
            raise RuntimeError(failure.message)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        try:
            answers = self._ask([read_request(request) for request in requests])
        except (EOFError, ConnectionError):
            # As if the graph had crashed in this process: `serve` notices that, and a ready model would never answer.
            print(f"The graph's process has ended (status {self._process.wait()}).", file=sys.stderr, flush=True)
            os._exit(1)
        return [as_response(answer) for answer in answers]

    def finalize(self) -> None:
        self._connection.close()
        self._process.wait()

    def _ask(self, message: Any) -> Any:
        self._connection.sendall(encode(message))
        return receive(self._connection)
