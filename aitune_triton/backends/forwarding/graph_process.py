"""The half that runs in the user's Python. It loads one graph, and answers until its connection closes."""

import contextlib
import os
import pkgutil
import socket
import sys
from pathlib import Path

from ...runtime.values.messages import Failure, encode, receive


def main() -> None:
    """Takes the backend's class as `module:name`, and the descriptor of the connection."""
    backend_class, descriptor = sys.argv[1:]
    with socket.socket(fileno=int(descriptor)) as connection, contextlib.suppress(EOFError, ConnectionError):
        config, folder, gpu = receive(connection)
        try:
            backend = pkgutil.resolve_name(backend_class)()
            graph = pkgutil.resolve_name(backend.served_graph)(backend, config, Path(os.fsdecode(folder)), gpu)
        except Exception as error:  # Triton logs it as the reason why the model did not load.
            connection.sendall(encode(Failure.of(error)))
            return
        connection.sendall(encode(None))
        while True:
            answers = graph.answer(receive(connection))
            connection.sendall(encode([Failure.of(item) if isinstance(item, Exception) else item for item in answers]))
