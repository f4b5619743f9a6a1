import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from aitune_triton.runtime.dispatch.index_guard import guarding_indices

TABLE = torch.arange(12.0).reshape(4, 3)
LOOKUPS = {
    "embedding": lambda index: torch.nn.functional.embedding(index, TABLE),
    "embedding_bag": lambda index: torch.nn.functional.embedding_bag(index[None], TABLE),
    "gather": lambda index: TABLE.gather(0, index[None]),
    "scatter in place": lambda index: TABLE.clone().scatter_(0, index[None], 1),
    "subscript": lambda index: TABLE.T[torch.tensor([True, False, True]), index],
    "assignment": lambda index: TABLE.clone().__setitem__(index, 0),
    "take": lambda index: TABLE[:, 0].take(index),
}


class Kernels(TorchDispatchMode):
    """Fails as a GPU would, where a kernel is handed a bad index."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            pytest.fail(f"{func} was run on a bad index")


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_bad_index_reaches_no_kernel(lookup):
    expected = lookup(torch.tensor([0, 3]))
    with Kernels(), guarding_indices("cuda:0"):
        torch.testing.assert_close(lookup(torch.tensor([0, 3])), expected)
        for bad in (4, -5):
            with pytest.raises(IndexError, match="to 3"):
                lookup(torch.tensor([0, bad]))
