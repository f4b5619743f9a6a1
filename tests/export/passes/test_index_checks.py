import pytest
import torch
from torch import nn

from aitune_triton.runtime.graphs.guard import UnprovenError
from benchmarks.operators.path import Exported

IDS = torch.zeros(2, 3, dtype=torch.int64)
BOTH_AXES = [(0, 0), (0, 1)]


class Lookup(nn.Module):
    """A table of ten rows, each of which holds its own place."""

    def __init__(self, index):
        super().__init__()
        self.index, self.table = index, nn.Embedding.from_pretrained(torch.arange(10.0)[:, None])

    def forward(self, ids):
        return self.table(self.index(ids))[..., 0] + ids * 0


def test_an_input_that_is_an_index_gets_a_limit_and_no_check():
    graph = Exported(Lookup(lambda ids: ids), IDS)
    assert not graph.checks.messages
    with pytest.raises(UnprovenError, match=r"the values of 'x.0' must be from 0 to 9"):
        graph(IDS - 1)


def test_a_computed_index_is_checked_row_by_row():
    graph = Exported(Lookup(lambda ids: ids.cumsum(1)), IDS, open_axes=BOTH_AXES)
    assert graph(torch.tensor([[4, 5]])).tolist() == [[4, 9]]
    assert not graph.checks.fails_together
    for ids in ([[5, 5]], [[0, -1]]):
        with pytest.raises(UnprovenError, match=r"the values of 'x.0' lead to an index past the end"):
            graph(torch.tensor(ids))


def test_a_position_past_a_table_of_weights_is_declined_and_requests_still_merge():
    graph = Exported(Lookup(lambda ids: 9 - torch.arange(ids.shape[1])), IDS, open_axes=BOTH_AXES)
    assert graph(torch.zeros(1, 10, dtype=torch.int64))[0, -1] == 0
    assert not graph.checks.fails_together
    with pytest.raises(
        UnprovenError, match=r"the sizes of 'x.0' lead to an index past the end of a table of length 10"
    ):
        graph(torch.zeros(1, 11, dtype=torch.int64))


def test_a_mask_that_is_indexed_by_its_own_positions_gets_no_check():
    def positions(mask):
        return mask[torch.arange(mask.shape[0])[:, None], torch.arange(mask.shape[1])]

    assert not Exported(positions, IDS, open_axes=BOTH_AXES).checks.messages


def test_a_scatter_does_not_count_from_the_end():
    graph = Exported(lambda ids: torch.zeros(2, 4).scatter(1, ids, 1.0), IDS)
    with pytest.raises(UnprovenError, match="must be from 0 to 3"):
        graph(IDS - 1)
