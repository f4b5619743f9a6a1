"""Reads, walks and writes ONNX files."""

from collections.abc import Iterator
from pathlib import Path

import onnx

MODEL_FILE = "model.onnx"
_LARGEST_SINGLE_FILE = 1 << 30


def save_model(model: onnx.ModelProto, folder: Path) -> Path:
    """The folder holds nothing else, so it can be copied whole."""
    folder.mkdir(parents=True, exist_ok=True)
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _LARGEST_SINGLE_FILE
    onnx.save(model, folder / MODEL_FILE, save_as_external_data=is_large, location=f"{MODEL_FILE}.data")
    return folder / MODEL_FILE


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in subgraphs(node):
            yield from all_nodes(subgraph)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its branches or its loop read from outside."""
    yield from filter(None, node.input)
    for subgraph in subgraphs(node):
        yield from (output.name for output in subgraph.output)
        for inner in subgraph.node:
            yield from names_read(inner)
