import pytest
import torch

from aitune_triton.backends.onnx_files import read_structure
from aitune_triton.backends.onnxruntime.packing import write_packed
from aitune_triton.runtime.graphs.guard import UnprovenError
from benchmarks.operators.path import Exported
from tests.support.modules import assert_graphs_answer, tuned


class Attention(torch.nn.Module):
    def forward(self, x, sees):
        return torch.nn.functional.scaled_dot_product_attention(x, x * 2, x + 1, sees)


class JoinsHeads(torch.nn.Module):
    def forward(self, x):
        heads = x.view(len(x), 5, 2, 4).transpose(1, 2)
        seen = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return seen.permute(0, 2, 1, 3).contiguous().view(len(x), 5, 8)


def test_heads_are_joined_whatever_the_layout_of_the_kernel(tmp_path):
    tuning = tuned(module := JoinsHeads(), [torch.randn(2, 5, 8)], tmp_path, layout="glue")
    assert [part.path for part in tuning.modules] == [""]
    assert_graphs_answer(module, tuning, [(torch.randn(3, 5, 8),)])


def test_a_query_that_sees_no_key_gives_zeros(tmp_path):
    x, sees = torch.randn(2, 2, 3, 4), torch.ones(2, 1, 3, 3, dtype=torch.bool)
    tuning = tuned(module := Attention(), [(x, sees)], tmp_path, layout="glue")
    sees[0, 0, 1] = False
    assert not module(x, sees)[0, :, 1].any()
    assert_graphs_answer(module, tuning, [(x, sees)])


class SharesHeads(torch.nn.Module):
    """Four heads of queries on two of keys: repeated under a mask, and with PyTorch's own flags."""

    def forward(self, x, bias):
        attend, keys = torch.nn.functional.scaled_dot_product_attention, x[:, :2] * 2
        repeated = keys[:, :, None].expand(-1, -1, 2, -1, -1).reshape(x.shape)
        return attend(x, repeated, repeated, bias) + attend(x, keys, keys + 1, is_causal=True, enable_gqa=True)


def test_shared_heads_are_not_repeated_and_long_inputs_run_in_blocks(tmp_path):
    def call(rows, length):
        bias = torch.randn(rows, 4, 1, length)
        bias[0, 1] = float("-inf")
        return torch.randn(rows, 4, length, 2), bias

    tuning = tuned(module := SharesHeads(), [call(1, 3), call(2, 5)], tmp_path, layout="glue")
    operators = [node.op_type for node in read_structure(tuning.files[0].path).graph.node]
    assert operators.count("If") == 2
    assert "Softmax" not in operators
    assert_graphs_answer(module, tuning, [call(2, 7), call(2, 700)])


MASKINGS = [{}, {"is_causal": True}, {"attn_mask": torch.ones(3, 3, dtype=torch.bool).tril()}]


@pytest.mark.parametrize("masking", MASKINGS)
def test_infinite_scores_are_left_to_pytorch(masking):
    def attend(x, divisor):
        return torch.nn.functional.scaled_dot_product_attention(x / divisor, -x, x, **masking)

    x = torch.rand(2, 2, 3, 4) + 1
    graph = Exported(attend, x, ones := torch.ones_like(x))
    torch.testing.assert_close(graph(x, ones), attend(x, ones))
    with pytest.raises(UnprovenError, match="lead to NaN or inf inside the model"):
        graph(x, 0 * ones)


@pytest.mark.parametrize("masking", MASKINGS)
def test_layers_of_attention_on_finite_values_need_no_check(masking):
    def two_layers(x):
        for _ in range(2):
            x = torch.nn.functional.scaled_dot_product_attention(x, x, x, **masking).relu()
        return x

    assert not Exported(two_layers, torch.rand(2, 2, 3, 4)).checks.messages


def test_a_single_query_keeps_its_scale_out_of_the_product(tmp_path):
    """With a scale of its own, ONNX Runtime's product of one row is twice as slow."""
    attend, query, keys = torch.nn.functional.scaled_dot_product_attention, torch.randn(2, 1, 4), torch.randn(2, 5, 4)
    graph = Exported(lambda query, keys: attend(query, keys, keys), query, keys)
    torch.testing.assert_close(graph(query, keys), attend(query, keys, keys))
    (tmp_path / "model.onnx").write_bytes(graph.file_bytes)
    write_packed(tmp_path / "model.onnx", tmp_path / "packed.onnx")
    nodes = read_structure(tmp_path / "packed.onnx").graph.node
    assert {attribute.f for node in nodes for attribute in node.attribute if attribute.name == "alpha"} == {1}
