"""Serves `backend: "tensorrt"`, with the runner that tuning uses."""

import json
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from ..native_rules import require_loadable
from ..runtime.exchange import from_torch, respond, to_torch
from ..runtime.gate import Tensors
from ..runtime.tensorrt_runner import TensorRTRunner


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        path = Path(pb_utils.get_model_dir()) / (config.get("default_model_filename") or "model.plan")
        self._runner = TensorRTRunner(path, f"cuda:{args['model_instance_device_id']}")
        require_loadable(config, self._runner.inputs, self._runner.outputs, len(self._runner.profiles))
        self._dtypes = {port.name: port.dtype for port in self._runner.inputs}
        self._batches = config["max_batch_size"] > 0

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        feeds = [{t.name(): to_torch(t, self._dtypes[t.name()]) for t in request.inputs()} for request in requests]
        groups: dict[Hashable, list[int]] = {}
        for index, feed in enumerate(feeds):
            groups.setdefault(
                tuple(feed[name].shape[1:] for name in self._dtypes) if self._batches else index, []
            ).append(index)
        responses: dict[int, Any] = {}
        for indices in groups.values():
            try:
                answers = self._run([feeds[index] for index in indices])
            except Exception as error:
                responses |= {index: respond(error) for index in indices}
            else:
                for index, answer in zip(indices, answers, strict=True):
                    responses[index] = pb_utils.InferenceResponse([from_torch(*item) for item in answer.items()])
        return [responses[index] for index in range(len(requests))]

    def _run(self, feeds: Sequence[Tensors]) -> list[Tensors]:
        if len(feeds) == 1:
            return [self._runner(feeds[0])]
        rows = [len(next(iter(feed.values()))) for feed in feeds]
        outputs = self._runner({name: torch.cat([feed[name] for feed in feeds]) for name in self._dtypes})
        return [
            dict(zip(outputs, parts, strict=True))
            for parts in zip(*(t.split(rows) for t in outputs.values()), strict=True)
        ]
