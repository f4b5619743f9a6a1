import numpy as np
import torch

from aitune_triton.runtime.state.own_objects import HeldMemory, OwnObjects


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


def test_a_write_is_undone_also_where_values_are_not_compared():
    """That is so for a weight, and for any tensor on a GPU."""
    weight, samples = torch.nn.Parameter(torch.zeros(1 << 19), requires_grad=False), np.zeros((1 << 24) + 1, np.uint8)
    own = OwnObjects([weight, samples])

    weight[-1] = samples[-1] = 1
    own.restore()

    assert not weight.any()
    assert not samples.any()


def test_a_storage_that_several_sequences_view_counts_once_and_one_of_the_model_not_at_all():
    batch, table, nothing = torch.zeros(4, 100), torch.zeros(1000, 100), OwnObjects([])
    held, rows = HeldMemory(free={table.data_ptr()}), [OwnObjects([row]) for row in (*batch[:2], table[3])]
    assert [own.size_in_bytes for own in rows] == [400] * 3

    for own in rows:
        held.replace(nothing, own)
    assert held.total_bytes == 3 * 400 + batch.nbytes

    for own in rows:
        held.replace(own, nothing)
    assert held.total_bytes == 0


def test_a_write_to_a_tensor_of_inference_mode_is_undone_although_it_has_no_version():
    with torch.inference_mode():
        weight = torch.nn.Parameter(torch.zeros(10_000), requires_grad=False)
        own = OwnObjects([weight])
        weight[0] += 1
        own.restore()
    assert not weight.any()


def test_state_past_the_limit_is_measured_and_not_copied():
    huge = np.broadcast_to(np.zeros(1), 1 << 40)
    assert OwnObjects([huge]).size_in_bytes == huge.nbytes
    windows = torch.zeros(1 << 20).unfold(0, 1 << 19, 1)
    assert OwnObjects([windows]).size_in_bytes == windows.nbytes
    assert OwnObjects([torch.zeros(1).expand(1 << 40)]).size_in_bytes == 4
