from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from aitune_triton.runtime.graphs import index_guard
from aitune_triton.runtime.graphs.index_guard import guarding_indices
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


class Kernels(TorchDispatchMode):
    """Fails as a GPU would, where a kernel is handed a bad index."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            pytest.fail(f"{func} was run on a bad index")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_bad_index_reaches_no_kernel(lookup, mode):
    expected = lookup(torch.tensor([0, 3]))
    with mode(), Kernels(), guarding_indices("cuda:0"):
        torch.testing.assert_close(lookup(torch.tensor([0, 3])), expected)
        for bad in (4, -5):
            # On the CPU, `one_hot` looks at its values before it calls any kernel.
            with pytest.raises((IndexError, RuntimeError), match=r"to 3|Class values"):
                lookup(torch.tensor([0, bad]))


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_guarded_kernels_check_first_in_every_thread(lookup):
    expected, library = lookup(torch.tensor([0, 3])), index_guard.guard_kernels("CPU")
    try:
        with ThreadPoolExecutor(1) as pool:
            torch.testing.assert_close(pool.submit(lookup, torch.tensor([0, 3])).result(), expected)
            with pytest.raises((IndexError, RuntimeError), match=r"it must be from -?\d to 3|Class values"):
                pool.submit(lookup, torch.tensor([0, 4])).result()
    finally:
        library._destroy()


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
    monkeypatch.setattr(index_guard, "_gpu_is_in_use", lambda: True)
    module = Tokens()
    tuning = tuned(module, [torch.full((2, length), 9) for length in (3, 5)], tmp_path, layout="glue")
    assert tuning.left_in_pytorch == {}
    assert set(refused) == {10, 12}
    with in_graphs(module, tuning) as fallbacks, pytest.raises(IndexError, match="from 0 to 9"):
        module.forward._device = "cuda"
        module(torch.tensor([[1, 10, 2]]))
    assert len(fallbacks) == 1
