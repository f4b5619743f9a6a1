"""Adds the worker's counts to Triton's own metrics."""

import collections
import os
import threading
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from ..worker.tally import DESCRIPTIONS, Metric, Series

_SECONDS_BETWEEN_UPDATES = 0.25


class Metrics:
    """Each update is a round trip to the server, so a thread makes them, and not for every request."""

    def __init__(self, model: str) -> None:
        # Instances that shared a series would each delete it when they are unloaded.
        self._labels = {"model": model, "process": str(os.getpid())}
        self._families: dict[Metric, Any] = {}
        self._counters: dict[Series, Any] = {}
        self._pending: collections.Counter[Series] = collections.Counter()
        self._lock = threading.Lock()
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._update_until_stopped, daemon=True)
        self._thread.start()

    def add(self, counts: Mapping[Series, int]) -> None:
        with self._lock:
            self._pending.update(counts)

    def stop(self) -> None:
        self._is_stopped.set()
        self._thread.join()
        self._counters.clear()  # Triton wants them gone before their families.
        self._families.clear()

    def _update_until_stopped(self) -> None:
        while not self._is_stopped.wait(_SECONDS_BETWEEN_UPDATES):
            with self._lock:
                pending, self._pending = self._pending, collections.Counter()
            try:
                for series, amount in pending.items():
                    self._counter(series).increment(max(amount, 0))
            except pb_utils.TritonModelException as error:  # As when Triton was started without metrics.
                pb_utils.Logger.log_warn(f"the model's own metrics are not kept: {error}")
                return

    def _counter(self, series: Series) -> Any:
        metric, labels = series
        if metric not in self._families:
            kind = pb_utils.MetricFamily.COUNTER
            self._families[metric] = pb_utils.MetricFamily(metric.value, DESCRIPTIONS[metric], kind)
        if series not in self._counters:
            self._counters[series] = self._families[metric].Metric(labels=self._labels | dict(labels))
        return self._counters[series]
