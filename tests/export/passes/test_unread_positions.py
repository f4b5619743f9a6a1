import onnx
import pytest
import torch
from torch import nn

from tests.support.modules import assert_graphs_answer, tuned


class Head(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(4, 50), read

    def forward(self, x):
        return self.read(self.layer(x))


def sizes_in(tuning):
    """Of the tensors that hold a layer's 50 features, all but their batch axis."""
    graphs = (onnx.shape_inference.infer_shapes(onnx.load(file.path)).graph for file in tuning.files)
    values = [value for graph in graphs for value in (*graph.value_info, *graph.output)]
    shapes = {tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in values}
    return {shape[1:] for shape in shapes if shape[:1] == (0,) and shape[-1] == 50}


@pytest.mark.parametrize(
    ("read", "sizes"),
    [
        (lambda logits: logits[:, -1, :], {(50,)}),
        (lambda logits: logits[:, -2:], {(2, 50)}),
        (lambda logits: logits[:, -1] + logits.mean(1), {(7, 50), (50,)}),
        (lambda logits: logits[..., -1], {(7, 50)}),
    ],
    ids=["the last", "the last two", "all are read", "one feature"],
)
def test_only_the_positions_that_are_read_are_computed(read, sizes, tmp_path):
    tuning = tuned(module := Head(read), [torch.randn(2, 7, 4)], tmp_path, layout="glue")
    assert sizes_in(tuning) == sizes
    assert_graphs_answer(module, tuning, [(torch.randn(3, 7, 4),)])


def test_an_ensemble_computes_neither_unread_positions_nor_unread_heads(tmp_path):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.read, self.unread = nn.Linear(4, 4), nn.Linear(4, 50), nn.Linear(4, 50)

        def forward(self, x):
            return self.read(hidden := self.body(x)), self.unread(hidden)

    steps = {"run": lambda model, x: model(x)[0][:, -1]}
    tuning = tuned(TwoHeads(), [torch.randn(2, 7, 4)], tmp_path, steps=steps, layout="ensemble")
    assert sizes_in(tuning) == {(50,)}
