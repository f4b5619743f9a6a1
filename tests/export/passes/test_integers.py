import pytest
from torch import tensor

from aitune_triton.runtime.graphs.guard import UnprovenError
from benchmarks.operators.path import Exported
from tests.support.operators import served


def test_sums_and_small_powers_of_large_integers_are_exact():
    total, cubes = served(lambda x: (x.sum(), (x % 2**20) ** 3), tensor([2**60 + 1, 2**55 + 2**20 - 1]))
    assert total.item() == 2**60 + 2**55 + 2**20
    assert cubes.tolist() == [1, (2**20 - 1) ** 3]


def test_a_power_of_integers_is_declined_where_it_would_be_rounded():
    graph = Exported(lambda n: 3**n, tensor([1, 2]))
    assert graph(tensor([0, 30])).tolist() == [1, 3**30]
    with pytest.raises(UnprovenError, match="a power of integers"):
        graph(tensor([0, 39]))
