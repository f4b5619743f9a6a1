"""Holds an exported function to PyTorch, on the values where the exporter's own translation is wrong."""

import torch

from benchmarks.operators.path import Exported


def served(function, *tensors):
    """The graph is made from other values than those that it is asked about."""
    return Exported(function, *map(torch.ones_like, tensors))(*tensors)


def assert_as_pytorch(function, *tensors):
    torch.testing.assert_close(served(function, *tensors), function(*tensors), rtol=1e-4, atol=0, equal_nan=True)


def assert_at_widths(function, shape, widths):
    graph = Exported(function, torch.ones(shape), open_axes=[(0, len(shape) - 1)])
    for width in widths:
        x = torch.rand(*shape[:-1], width, generator=torch.Generator().manual_seed(width))
        torch.testing.assert_close(graph(x), function(x), rtol=1e-3, atol=1e-4)
