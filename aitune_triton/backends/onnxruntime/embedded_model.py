"""Serves `backend: "onnxruntime"`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import triton_python_backend_utils as pb_utils

from ...runtime.graphs.onnx_session import ThriftySession, open_session, run_with_bfloat16, session_ports
from ...runtime.relay.exchange import read_request, respond
from ...runtime.values.dtypes import DTYPES
from ...runtime.values.merging import answer_alone, answer_together
from ...runtime.values.messages import BFLOAT16
from ...runtime.values.wire import Arrays
from ..native_rules import Config
from .rules import OnnxRuntimeRules

_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}


def _model_file(folder: Path, config: Config) -> Path:
    path = folder / (config.get("default_model_filename") or "model.onnx")
    return path / "model.onnx" if path.is_dir() else path


class TritonPythonModel:
    """Needs no torch, so it starts in a fraction of the time of the general one."""

    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        given = config.as_dict()
        if given["input"] and given["output"]:
            return config
        inputs, outputs = session_ports(open_session(_model_file(Path(pb_utils.get_model_dir()), given)))
        can_batch = all(port.shape[:1] == (-1,) and len(port.shape) > 1 for port in (*inputs, *outputs))
        if can_batch and not (given["max_batch_size"] or given["input"] or given["output"]):
            config.set_max_batch_size(4)  # The native backend's default.
            config.set_dynamic_batching()
        batches = config.as_dict()["max_batch_size"] > 0
        for side, ports, add in (("input", inputs, config.add_input), ("output", outputs, config.add_output)):
            for port in () if given[side] else ports:
                add(
                    {
                        "name": port.name,
                        "data_type": DTYPES[port.dtype].config,
                        "dims": list(port.shape[batches:]) or [1],
                    }
                )
        return config

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        options = onnxruntime.SessionOptions()
        level = _LEVELS.get(config.get("optimization", {}).get("graph", {}).get("level", 0), "ORT_ENABLE_ALL")
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        threads = config.get("parameters", {}).get("intra_op_thread_count", {}).get("string_value", "")
        gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        path = _model_file(Path(pb_utils.get_model_dir()), config)
        self._session = open_session(path, gpu, int(threads) if threads.isdigit() else 0, options=options)
        self._thrifty = ThriftySession(self._session)
        inputs, outputs = session_ports(self._session)
        OnnxRuntimeRules().require_loadable(config, inputs, outputs)
        self._scalars = {port.name for port in inputs if not port.shape}
        self._texts = {port.name for port in inputs if port.dtype == "bytes"}
        self._has_bfloat16 = any(port.dtype == "bfloat16" for port in (*inputs, *outputs))
        self._outputs = [tensor["name"] for tensor in config["output"]]
        self._batches = config["max_batch_size"] > 0

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        feeds = [read_request(request) for request in requests]
        answers = (
            answer_together(feeds, self._run) if self._batches else [answer_alone(feed, self._run) for feed in feeds]
        )
        return [respond(answer) for answer in answers]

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
