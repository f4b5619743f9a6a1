"""Answers the requests of a graph's Triton model with the backend's runner, on the embedded server."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..runtime.values.merging import answer_alone, answer_together
from ..runtime.values.wire import Arrays
from ..runtime.worker.remote_graph import as_array, as_tensor
from .base import Backend
from .native_rules import Config, renamed


class ServedRunner:
    """A runner that follows a Triton config, and refuses one that the native backend would refuse."""

    def __init__(self, backend: Backend, config: Config, folder: Path, gpu: int | None) -> None:
        path = folder / (config.get("default_model_filename") or backend.file_name)
        runner: Any = backend.open_runner(path, "cpu" if gpu is None else f"cuda:{gpu}")
        self._runner = runner
        self._names = backend.config_names(runner.inputs, runner.outputs)
        inputs, outputs = renamed(runner.inputs, self._names), renamed(runner.outputs, self._names)
        backend.rules.require_loadable(config, inputs, outputs, len(getattr(runner, "profiles", ())))
        self.inputs = {listed.name: port for listed, port in zip(inputs, runner.inputs, strict=True)}
        """The runner's ports, by their names in the config."""
        if backend.runs_on_torch_threads and (threads := config.get("parameters", {}).get("INTRA_OP_THREAD_COUNT")):
            torch.set_num_threads(int(threads["string_value"]))
        self._batches = config["max_batch_size"] > 0

    def answer(self, feeds: Sequence[Arrays]) -> list[Arrays | Exception]:
        """Returns the outputs or the error of each request."""
        answers = self.answer_tensors([{name: as_tensor(array) for name, array in feed.items()} for feed in feeds])
        return [
            answer if isinstance(answer, Exception) else {name: as_array(tensor) for name, tensor in answer.items()}
            for answer in answers
        ]

    def answer_tensors(self, feeds: Sequence[dict[str, Any]]) -> list[dict[str, Any] | Exception]:
        """Does the same on tensors, which may stay on a GPU."""
        if self._batches:
            return answer_together(feeds, self._run)
        return [answer_alone(feed, self._run) for feed in feeds]

    def _run(self, feed: dict[str, Any]) -> dict[str, Any]:
        outputs = self._runner({self.inputs[name].name: tensor for name, tensor in feed.items()})
        return {self._names.get(name, name): tensor for name, tensor in outputs.items()}
