import torch

from tests.support.modules import assert_graphs_answer, tuned


class Attention(torch.nn.Module):
    def forward(self, x, sees):
        return torch.nn.functional.scaled_dot_product_attention(x, x * 2, x + 1, sees)


def test_a_query_that_sees_no_key_gives_zeros(tmp_path):
    x, sees = torch.randn(2, 2, 3, 4), torch.ones(2, 1, 3, 3, dtype=torch.bool)
    tuning = tuned(module := Attention(), [(x, sees)], tmp_path, layout="glue")
    sees[0, 0, 1] = False
    assert not module(x, sees)[0, :, 1].any()
    assert_graphs_answer(module, tuning, [(x, sees)])
