import threading

import psutil
import pytest
import torch

from aitune_triton.runtime.worker.mapped_weights import release_pages_of


@pytest.mark.parametrize("is_written", [False, True])
def test_pages_that_were_only_read_are_released_and_no_value_changes(is_written, tmp_path, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    file, expected = tmp_path / "model.pt", torch.arange(1 << 20)
    torch.save(expected, file)
    weight = torch.load(file, mmap=True)
    assert torch.equal(weight, expected)
    if is_written:
        weight[7] = expected[7] = -1

    release_pages_of(file)

    resident = sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(file))
    assert (resident > 0) == is_written
    assert torch.equal(weight, expected)
