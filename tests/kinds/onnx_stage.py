"""An ONNX file with external weights and a rank-0 input is one stage of a module."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from aitune_triton import OnnxModule

GRAPH = """<ir_version: 9, opset_import: ["": 18]>
scale (float[N, 32] x, float factor) => (float[N, 32] y) { product = MatMul(x, w)  y = Mul(product, factor) }"""


class Net(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.ready, self.head = OnnxModule(path), nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.ready(x, factor=torch.tensor(0.5))["y"])


def load_model():
    graph, path = onnx.parser.parse_model(GRAPH), Path(tempfile.mkdtemp()) / "scale.onnx"
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.tri(32, dtype=np.float32), "w"))
    onnx.save(graph, path, save_as_external_data=True, location="scale.data")
    return Net(path)


def sample_inputs():
    return [torch.randn(2, 32)]


def requests():
    return [{"x": torch.randn(rows, 32)} for rows in (1, 6)]


EXPECT = {"layout": "glue", "graphs": 2}
