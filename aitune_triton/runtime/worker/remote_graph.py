"""A graph that is another Triton model."""

from collections.abc import Sequence

import torch

from ..graphs.guard import Runner, Tensors
from ..specs import GraphModel, Port
from ..values.messages import BFLOAT16
from ..values.wire import Array, Arrays, wire_shape
from .relay_link import RelayLink


def send_ports(ports: Sequence[Port], tensors: Tensors, batches: bool) -> Arrays:
    return {p.name: as_array(tensors[p.name]).reshape(wire_shape(tensors[p.name].shape, batches)) for p in ports}


def receive_ports(ports: Sequence[Port], arrays: Arrays) -> Tensors:
    return {p.name: as_tensor(arrays[p.name].reshape(-1) if len(p.shape) == 1 else arrays[p.name]) for p in ports}


def as_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return tensor.numpy(force=True)


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def remote_graph(graph: GraphModel, link: RelayLink) -> Runner:
    listed = {port.name: graph.config_names.get(port.name, port.name) for port in (*graph.inputs, *graph.outputs)}
    output_names = [listed[port.name] for port in graph.outputs]

    def run(feed: Tensors) -> Tensors:
        inputs = send_ports(graph.inputs, feed, graph.max_batch_size > 0)
        made = link.call_model(graph.name, {listed[name]: array for name, array in inputs.items()}, output_names)
        return receive_ports(graph.outputs, {port.name: made[listed[port.name]] for port in graph.outputs})

    return run
