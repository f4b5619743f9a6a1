import onnx
import pytest
import torch
from torch import tensor
from torch.nn import functional as F

from aitune_triton.runtime.graphs.guard import UnprovenError
from benchmarks.operators.path import Exported
from tests.support.operators import served


def test_values_that_pytorch_rejects_are_declined():
    with pytest.raises(UnprovenError, match="a class that does not exist"):
        served(F.cross_entropy, torch.zeros(2, 3), tensor([0, -1]))


def test_a_shift_is_declined_unless_it_is_within_the_bits():
    assert served(torch.bitwise_left_shift, tensor([3, 1]), tensor([2, 62])).tolist() == [12, 2**62]
    for places in (-1, 64):
        with pytest.raises(UnprovenError, match="a shift by"):
            served(torch.bitwise_right_shift, tensor([3]), tensor([places]))


def test_a_grid_far_outside_is_declined_and_never_reaches_the_kernel():
    image, grid = torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 1, 2)
    graph = Exported(lambda image, grid: F.grid_sample(image, grid, align_corners=False), image, grid)
    with pytest.raises(UnprovenError, match="far outside"):
        graph(image, grid + 1e30)
    nodes = onnx.load_from_string(graph.file_bytes).graph.node
    (sampler,) = (node for node in nodes if node.op_type == "GridSample")
    assert [node.op_type for node in nodes if sampler.input[1] in node.output] == ["Where"]
