"""Serves `backend: "onnxruntime"`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from ...runtime.graphs.onnx_session import open_session, session_ports
from ...runtime.relay.exchange import as_response, read_request
from ...runtime.values.dtypes import DTYPES
from . import OnnxRuntime
from .served_session import ServedSession, model_file


class TritonPythonModel:
    """What Triton loads in place of its native backend."""

    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        """Fills in the inputs and outputs that the config leaves out, from the ONNX file.

        If the config gives neither of them and no batch size, this also turns batching on where the graph allows it.
        """
        given = config.as_dict()
        if given["input"] and given["output"]:
            return config
        inputs, outputs = session_ports(open_session(model_file(Path(pb_utils.get_model_dir()), given)))
        can_batch = all(port.shape[:1] == (-1,) and len(port.shape) > 1 for port in (*inputs, *outputs))
        if can_batch and not (given["max_batch_size"] or given["input"] or given["output"]):
            config.set_max_batch_size(4)  # The native backend's default.
            config.set_dynamic_batching()
        batches = config.as_dict()["max_batch_size"] > 0
        for side, ports, add in (("input", inputs, config.add_input), ("output", outputs, config.add_output)):
            if given[side]:
                continue
            for port in ports:
                add(
                    {
                        "name": port.name,
                        "data_type": DTYPES[port.dtype].config,
                        "dims": list(port.shape[batches:]) or [1],
                    }
                )
        return config

    def initialize(self, args: dict[str, str]) -> None:
        gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        config = json.loads(args["model_config"])
        self._graph = ServedSession(OnnxRuntime(), config, Path(pb_utils.get_model_dir()), gpu)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return [as_response(answer) for answer in self._graph.answer([read_request(request) for request in requests])]
