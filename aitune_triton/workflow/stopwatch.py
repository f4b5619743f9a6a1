"""Announces the stages of a build, and times them."""

import contextlib
import logging
import time
from collections.abc import Iterator

logger = logging.getLogger(__name__)


class Stopwatch:
    """Announces each stage, and keeps its time for the report."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def stage(self, name: str, doing: str) -> Iterator[None]:
        logger.info(doing)
        start = time.monotonic()
        yield
        self.seconds[name] = time.monotonic() - start
