"""Runs the gateway, on a thread of its own so that its owner decides what a signal does."""

import os
import socket
import threading
from collections.abc import Callable

import uvicorn

from . import API_KEY_VARIABLE
from .app import make_app

# Clients and load balancers keep an idle connection for up to a minute. If we closed it first, a request could be lost.
_IDLE_CONNECTION_SECONDS = 75


class CannotStartError(Exception):
    """The address or the key cannot be used."""


class Gateway:
    """Takes its port when it is made, and answers from `start` on."""

    def __init__(self, url: str, host: str, port: int, max_body_mib: int) -> None:
        """Reads the API key and opens the port, or raises `CannotStartError`. `url` is the address of Triton."""
        # A secret that was saved by an editor ends in a newline.
        self.api_key = os.environ[API_KEY_VARIABLE].strip() if API_KEY_VARIABLE in os.environ else None
        if self.api_key == "":
            raise CannotStartError(f"{API_KEY_VARIABLE} is empty. Give it a key, or unset it to need none.")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host.strip("[]"), port), family=family)
        except OSError as error:
            reason = f"Cannot listen on {host}:{port}: {error.strerror}."
            raise CannotStartError(f"{reason} Change --api-port or --host.") from None
        app = make_app(url, self.api_key, max_body_mib << 20)
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._ended = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="gateway", daemon=True).start()

    def _run(self) -> None:
        try:
            self._server.run([self._socket])
        finally:
            self._ended.set()

    def stop_accepting(self) -> None:
        """Makes it end as soon as it has answered the requests in flight."""
        self._server.should_exit = True

    def wait(self, seconds: float | None) -> bool:
        """Returns whether it has ended within that time."""
        return self._ended.wait(seconds)

    def run_until_interrupted(self, on_start: Callable[[], None] = lambda: None) -> bool:
        """Serves until a KeyboardInterrupt, then answers what was accepted. Returns False if it ended by itself."""
        self.start()
        try:
            on_start()
            self.wait(None)
        except KeyboardInterrupt:
            self.stop_accepting()
            return self.wait(None)
        return False
