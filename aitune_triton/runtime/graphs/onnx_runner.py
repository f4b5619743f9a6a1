"""Runs an ONNX file on torch tensors."""

import json
from pathlib import Path

import onnxruntime
import torch

from ..specs import APPENDS_KEY, RESULTS_FROM
from ..values.wire import Arrays
from .kv_cache import CacheAppender
from .lent_weights import weights_among
from .onnx_binding import BoundSession
from .onnx_session import ThriftySession, open_session, session_ports
from .tensors import Tensors, as_numpy

_METADATA_BYTES = 1 << 20


class OnnxRunner:
    """Runs one file. On a GPU, its inputs and outputs stay there; on a CPU, it appends to a KV cache in place."""

    maps_weights = True
    """So opening a glue's graph twice takes little more memory."""

    def __init__(self, path: Path, device: str = "cpu", threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        # Threads that spin on after a run would take the cores from whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # A cache has another length at each step, so each run would plan its memory, and keep the plan, in vain.
        options.enable_mem_pattern = not _seems_to_append(path)
        if device == "cpu":
            stream, place = None, torch.device(device)
            session = open_session(path, None, threads, options)
        else:
            stream = torch.cuda.Stream(device)
            place = stream.device
            session = open_session(path, place.index, threads, options, stream.cuda_stream)
        self._session = ThriftySession(session)
        inputs, self.outputs = session_ports(session)
        weights = self._weights = weights_among((port.name for port in inputs), path)
        self.inputs = tuple(port for port in inputs if port.name not in weights)
        self._input_names = [port.name for port in self.inputs]
        self._output_names = [port.name for port in self.outputs]
        self._bound, self._appender = None, None
        if stream or weights or any(port.dtype == "bfloat16" for port in (*inputs, *self.outputs)):
            self._bound = BoundSession(session, place, stream, weights)
        elif appends := session.get_modelmeta().custom_metadata_map.get(APPENDS_KEY):
            may_look_ahead = any(value.name == RESULTS_FROM for value in session.get_overridable_initializers())
            self._appender = CacheAppender(json.loads(appends), self._input_names, may_look_ahead)

    def __call__(self, feed: Tensors) -> Tensors:
        if self._bound:
            return self._bound(feed)
        if self._appender:
            return self._appender.run(self._run, feed)
        outputs = self._run({name: as_numpy(feed[name]) for name in self._input_names})
        return {name: torch.from_numpy(array) for name, array in outputs.items()}

    def _run(self, feed: Arrays) -> Arrays:
        return dict(zip(self._output_names, self._session.run(self._output_names, feed), strict=True))


def _seems_to_append(path: Path) -> bool:
    """Looks for our mark before a session is open. An ONNX file has its metadata near its end."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _METADATA_BYTES))
        return APPENDS_KEY.encode() in file.read()
