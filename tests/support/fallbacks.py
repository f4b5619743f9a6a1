"""Collects what the Python API logs when PyTorch answers a tuned module's call."""

import contextlib
import logging


class _Collector(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def logged_fallbacks():
    logger, collector = logging.getLogger("aitune_triton.api.tune"), _Collector()
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)
