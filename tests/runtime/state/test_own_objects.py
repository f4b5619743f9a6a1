import numpy as np
import torch

from aitune_triton.runtime.state.own_objects import OwnObjects


def test_changes_in_place_are_undone_however_large_the_object():
    heard, hidden, table = [1], torch.zeros(10_000), np.zeros(10_000)
    own = OwnObjects([{"heard": heard, "more": (hidden, table)}])

    heard.append(2)
    hidden.numpy()[-1] = table[-1] = 1
    own.restore()

    assert heard == [1]
    assert not hidden.any()
    assert not table.any()


def test_shared_objects_are_neither_counted_nor_undone():
    shared, hidden = torch.zeros(1000), torch.zeros(100)
    own = OwnObjects([hidden, hidden, shared], shared={id(shared)})

    shared += 1
    own.restore()

    assert own.size_in_bytes == hidden.nbytes
    assert shared.all()
