"""Answers the requests of a model with `backend: "onnxruntime"`, on the embedded server."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime

from ...runtime.graphs.onnx_session import ThriftySession, open_session, run_with_bfloat16, session_ports
from ...runtime.values.merging import answer_alone, answer_together
from ...runtime.values.messages import BFLOAT16
from ...runtime.values.wire import Arrays
from ..base import Backend
from ..native_rules import Config

_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}


def model_file(folder: Path, config: Config) -> Path:
    """Finds the ONNX file in a version's folder, as the native backend does."""
    path = folder / (config.get("default_model_filename") or "model.onnx")
    return path / "model.onnx" if path.is_dir() else path


class ServedSession:
    """A session that follows a Triton config. It needs no torch, so it starts much sooner than a `ServedRunner`."""

    def __init__(self, backend: Backend, config: Config, folder: Path, gpu: int | None) -> None:
        options = onnxruntime.SessionOptions()
        level = _LEVELS.get(config.get("optimization", {}).get("graph", {}).get("level", 0), "ORT_ENABLE_ALL")
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        threads = config.get("parameters", {}).get("intra_op_thread_count", {}).get("string_value", "")
        path = model_file(folder, config)
        self._session = open_session(path, gpu, int(threads) if threads.isdigit() else 0, options=options)
        self._thrifty = ThriftySession(self._session)
        inputs, outputs = session_ports(self._session)
        backend.rules.require_loadable(config, inputs, outputs)
        self._scalars = {port.name for port in inputs if not port.shape}
        self._texts = {port.name for port in inputs if port.dtype == "bytes"}
        self._has_bfloat16 = any(port.dtype == "bfloat16" for port in (*inputs, *outputs))
        self._outputs = [tensor["name"] for tensor in config["output"]]
        self._batches = config["max_batch_size"] > 0

    def answer(self, feeds: Sequence[Arrays]) -> list[Arrays | Exception]:
        """Returns the outputs or the error of each request."""
        if self._batches:
            return answer_together(feeds, self._run)
        return [answer_alone(feed, self._run) for feed in feeds]

    def _run(self, feed: Arrays) -> Arrays:
        feed = feed | {name: feed[name].reshape(()) for name in self._scalars}
        for name in self._texts:
            feed[name] = feed[name].copy()
            feed[name].flat[:] = [item.decode() for item in feed[name].flat]
        if self._has_bfloat16:
            return dict(
                zip(self._outputs, run_with_bfloat16(self._session, self._outputs, feed, BFLOAT16), strict=True)
            )
        return dict(zip(self._outputs, self._thrifty.run(self._outputs, feed), strict=True))
