from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from aitune_triton.runtime.graphs import index_guard
from aitune_triton.runtime.graphs.index_guard import guarding_probes
from tests.support.modules import in_graphs, tuned

TABLE = torch.arange(12.0).reshape(4, 3)
LOOKUPS = {
    "embedding": lambda index: torch.nn.functional.embedding(index, TABLE),
    "embedding_bag": lambda index: torch.nn.functional.embedding_bag(index[None], TABLE),
    "gather": lambda index: TABLE.gather(0, index[None]),
    "scatter in place": lambda index: TABLE.clone().scatter_(0, index[None], 1),
    "subscript": lambda index: TABLE.T[torch.tensor([True, False, True]), index],
    "assignment": lambda index: TABLE.clone().__setitem__(index, 0),
    "take": lambda index: TABLE[:, 0].take(index),
    "one_hot": lambda index: torch.nn.functional.one_hot(index, 4),
    "cross_entropy": lambda index: torch.nn.functional.cross_entropy(TABLE.T[:2], index),
}


@pytest.fixture(autouse=True)
def cpu_kernels_stand_for_a_gpus(monkeypatch):
    monkeypatch.setattr(index_guard, "_key_of_gpu_kernels", lambda: "CPU")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_bad_index_reaches_no_kernel_in_any_thread(lookup, mode):
    expected = lookup(torch.tensor([0, 3]))
    with guarding_probes(), ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(mode()(lookup), torch.tensor([0, 3])).result(), expected)
        for bad in (4, -5):
            # On the CPU, `one_hot` looks at its values before it calls any kernel.
            with pytest.raises((IndexError, RuntimeError), match=r"it must be from -?\d to 3|Class values"):
                pool.submit(mode()(lookup), torch.tensor([0, bad])).result()


def test_the_guard_lasts_until_its_last_holder_leaves():
    with guarding_probes():
        with guarding_probes():
            pass
        with pytest.raises(IndexError, match="it must be from"):
            LOOKUPS["embedding"](torch.tensor([4]))
    with pytest.raises(IndexError, match="index out of range in self"):
        LOOKUPS["embedding"](torch.tensor([4]))


def test_control_flow_runs_under_the_guard():
    with guarding_probes(), torch.no_grad():
        chosen = torch.ops.higher_order.cond(torch.tensor(True), torch.neg, torch.abs, (TABLE,))
    assert torch.equal(chosen, -TABLE)


class Tokens(torch.nn.Module):
    """Each lookup runs as on a GPU. Probes that raise its ids, or its length, pass the end of a table."""

    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(10, 4), torch.nn.Embedding(12, 4)

    def forward(self, ids):
        return self.words(ids) + self.places(torch.arange(ids.shape[1]))


def test_neither_a_build_nor_a_request_hands_a_kernel_a_bad_index(tmp_path, monkeypatch):
    lookup, refused = torch.nn.functional.embedding, []

    def as_on_a_gpu(ids, table, *rest, **named):
        try:
            return lookup(ids, table, *rest, **named)
        except IndexError as error:
            if "it must be from" not in str(error):
                pytest.fail(f"a kernel was run on a bad index: {error}")
            refused.append(len(table))
            raise

    monkeypatch.setattr(torch.nn.functional, "embedding", as_on_a_gpu)
    module = Tokens()
    tuning = tuned(module, [torch.full((2, length), 9) for length in (3, 5)], tmp_path, layout="glue")
    assert tuning.left_in_pytorch == {}
    assert set(refused) == {10, 12}
    with in_graphs(module, tuning) as fallbacks, guarding_probes(), pytest.raises(IndexError, match="from 0 to 9"):
        module(torch.tensor([[1, 10, 2]]))
    assert len(fallbacks) == 1
