"""Memory is used again only when nothing can see it any more, and holds nothing of its last user."""

import time
import weakref

import numpy as np
import pytest
import torch

from aitune_triton.runtime.graphs.spare_memory import SECONDS_KEPT, SpareMemory

SHAPE = (4, 1 << 18)


@pytest.fixture
def memory():
    memory = SpareMemory()
    memory.keep()
    return memory


def block_of(array):
    return weakref.ref(array.base.base.obj)


def test_memory_comes_back_as_zeros_once_its_last_view_is_gone(memory):
    array = memory.zeros(SHAPE)
    array[:] = 7
    block, view = block_of(array), torch.from_numpy(array[1])[:3]
    del array
    other = memory.zeros(SHAPE)
    assert view.tolist() == [7] * 3 and not np.shares_memory(other, block())
    del view
    larger = memory.zeros((5, SHAPE[1]))
    assert np.shares_memory(larger, block()) and not larger.any()


@pytest.mark.parametrize(("later", "fewer_bytes"), [(SECONDS_KEPT + 1, 0), (0, 1)])
def test_memory_is_freed_when_it_fits_no_longer_is_old_or_is_past_the_budget(memory, later, fewer_bytes):
    small = block_of(memory.zeros(SHAPE))
    assert small() is not None
    large = block_of(memory.zeros((3, *SHAPE)))
    assert small() is None and large() is not None
    memory.release_unused(time.monotonic(), large().nbytes)
    assert large() is not None
    memory.release_unused(time.monotonic() + later, large().nbytes - fewer_bytes)
    assert large() is None


def test_nothing_is_kept_unless_that_is_asked_for():
    assert SpareMemory().zeros(SHAPE).flags.owndata
