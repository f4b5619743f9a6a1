"""Up to which length a graph's calls may be padded. The graphs here are plain functions."""

import pytest
import torch

from aitune_triton.tuning.padding_proof import PaddingProof

AXES = (("ids", 1), ("mask", 1))


def feed_of(length):
    ones = torch.ones(1, length, dtype=torch.int64)
    return {"ids": ones.cumsum(1) % 5 + 2, "mask": ones, "position": torch.tensor([[length]])}


def agree(expected, actual):
    return all(a.shape == actual[name].shape and torch.allclose(a, actual[name]) for name, a in expected.items())


def proven(compute):
    def run(feed):
        return {"y": compute(feed["ids"] * feed["mask"], feed["position"])}

    proof = PaddingProof(run, lambda _: True, agree, ["ids", "mask", "position"], AXES, [feed_of(4), feed_of(9)])
    return proof.length(at_end=True, longest=1024)


@pytest.mark.parametrize(
    ("compute", "most"),
    [
        (lambda ids, position: ids.sum(1), 1024),
        (lambda ids, position: ids[:, -100:].sum(1), 60),
        (lambda ids, position: ids.sum(1) * (2 if ids.shape[1] > 500 else 1), 60),
        (lambda ids, position: ids.sum(1) * torch.where(position.max() > 500, 2, 1), 60),
    ],
    ids=["harmless", "a window", "a branch on the length", "a table picked by the longest row"],
)
def test_padding_is_used_only_as_far_as_a_short_row_beside_a_long_one_stays_right(compute, most):
    length = proven(compute)
    assert (length.most, length.masks) == (most, ("mask",))


def test_padding_that_shows_at_once_is_not_used():
    assert proven(lambda ids, position: ids.float().mean(1)) is None
