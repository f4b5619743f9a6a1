"""A graph that is another Triton model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from ..dispatch.guard import Tensors
from ..specs import GraphModel, Port
from ..values.wire import wire_shape
from .exchange import from_torch, to_torch
from .merging import merge


def send_ports(ports: Sequence[Port], tensors: Tensors, batches: bool) -> list[Any]:
    return [from_torch(p.name, tensors[p.name].reshape(wire_shape(tensors[p.name].shape, batches))) for p in ports]


def receive_ports(ports: Sequence[Port], tensors: Iterable[Any]) -> Tensors:
    by_name = {tensor.name(): tensor for tensor in tensors}
    received = {}
    for port in ports:
        tensor = to_torch(by_name[port.name], port.dtype)
        received[port.name] = tensor.reshape(-1) if len(port.shape) == 1 else tensor
    return received


class RemoteGraph:
    def __init__(self, graph: GraphModel) -> None:
        self._graph = graph
        self._output_names = [port.name for port in graph.outputs]

    def __call__(self, feed: Tensors) -> Tensors:
        """A model that batches has independent rows, so more of them than it takes can go in pieces."""
        most, names = self._graph.max_batch_size, [port.name for port in self._graph.inputs]
        if not most or (rows := len(feed[names[0]])) <= most:
            return self._send(feed)
        starts = range(0, rows, most)
        return merge([self._send({name: feed[name][n : n + most] for name in names}) for n in starts], torch.cat)

    def _send(self, feed: Tensors) -> Tensors:
        graph = self._graph
        inputs = send_ports(graph.inputs, feed, graph.max_batch_size > 0)
        request = pb_utils.InferenceRequest(
            model_name=graph.name, model_version=1, inputs=inputs, requested_output_names=self._output_names
        )
        response = request.exec()
        if response.has_error():
            raise RuntimeError(f"model {graph.name!r} failed: {response.error().message()}")
        return receive_ports(graph.outputs, response.output_tensors())
