"""Shows on stderr what a command is doing, and for how long it has run."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

_LOGGER = "aitune_triton"
_MAX_SILENCE_SECONDS = 15.0


class _WarnsOnce(logging.Logger):
    """Drops a warning that it has already given. A library that warns at each call would bury the progress."""

    def handle(self, record: logging.LogRecord) -> None:
        seen: set[str] = vars(self).setdefault("seen", set())
        if record.levelno != logging.WARNING or record.getMessage() not in seen:
            super().handle(record)
        if record.levelno == logging.WARNING:
            seen.add(record.getMessage())


class _TimedHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Starts each line with the time so far, and remembers the step that is running."""

    def __init__(self) -> None:
        super().__init__()
        self._start = self.last_line_at = time.monotonic()
        self._step = ""

    def format(self, record: logging.LogRecord) -> str:
        self.last_line_at = time.monotonic()
        minutes, seconds = divmod(int(self.last_line_at - self._start), 60)
        text = super().format(record)
        if record.levelno == logging.INFO and not text.startswith(" "):  # An indented line says how a step went.
            self._step = text
        return f"[{minutes:2}:{seconds:02}] {'Warning: ' if record.levelno == logging.WARNING else ''}{text}"

    def repeat_step(self) -> None:
        # Not through a logger: those are all switched off while PyTorch's exporter runs.
        self.handle(logging.makeLogRecord({"msg": f"  Still at it: {self._step}", "levelno": logging.INFO}))


def show_messages(debug: bool) -> None:
    logging.setLoggerClass(_WarnsOnce)
    logger = logging.getLogger(_LOGGER)
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.propagate = False


@contextlib.contextmanager
def timed_progress(max_silence: float = _MAX_SILENCE_SECONDS) -> Iterator[None]:
    """Adds the time so far to each message, and breaks any long silence."""
    logger, handler, ended = logging.getLogger(_LOGGER), _TimedHandler(), threading.Event()

    def break_silences() -> None:
        while not ended.wait(handler.last_line_at + max_silence - time.monotonic()):
            if time.monotonic() >= handler.last_line_at + max_silence:
                handler.repeat_step()

    earlier, logger.handlers = logger.handlers, [handler]
    thread = threading.Thread(target=break_silences, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        logger.handlers = earlier
