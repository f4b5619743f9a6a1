import torch
from torch import nn

from tests.support.modules import in_graphs, tuned


class Appending(nn.Linear):
    def forward(self, x, cache):
        cache[0] = torch.cat([cache[0], x[:, None]], 1)
        return super().forward(cache[0].mean(1))


def run(model, x):
    cache = [x[:, None].repeat(1, 2, 1)]
    for _ in range(1 + 50 * bool(x.min() > 1e6)):
        x = model(x.tanh(), cache)
    return x


def test_a_cache_may_grow_though_every_sample_stopped_after_one_step(tmp_path):
    module, long = Appending(4, 4), torch.full((2, 4), 2e6)
    tuning = tuned(module, [torch.randn(2, 4)], tmp_path, steps={"run": run}, layout="glue")
    with torch.no_grad():
        expected = run(module, long)
    with in_graphs(module, tuning) as fallbacks:
        torch.testing.assert_close(run(module, long), expected, rtol=1e-3, atol=1e-4)
    assert ([part.path for part in tuning.modules], fallbacks) == ([""], [])


class Doubling(nn.Linear):
    def forward(self, pictures):
        pictures[0] = super().forward(pictures[0]).repeat(1, 2, 1)
        return pictures[0]


def test_what_a_module_enlarges_in_place_is_no_cache(tmp_path):
    steps = {"run": lambda model, x: model([x])}
    (part,) = tuned(Doubling(4, 4), [torch.randn(2, 3, 4)], tmp_path, steps=steps, layout="glue").modules
    assert [graph.contract.ranges[0][1] for graph in part.graphs] == [(3, 3)]
