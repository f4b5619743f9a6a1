import torch

from tests.support.modules import assert_graphs_answer, tuned


class Attention(torch.nn.Module):
    def forward(self, query, keys):
        is_causal = query.shape[2] > 1
        return torch.nn.functional.scaled_dot_product_attention(query, keys, keys, is_causal=is_causal)


def call(queries, keys):
    return torch.randn(1, 2, queries, 4), torch.randn(1, 2, keys, 4)


def test_attention_may_take_its_flag_from_a_size(tmp_path):
    module = Attention()
    tuning = tuned(module, [call(1, 5), call(3, 6), call(4, 9)], tmp_path, layout="glue", max_batch_size=1)
    assert_graphs_answer(module, tuning, [call(1, 7), call(2, 7), call(6, 8)])
