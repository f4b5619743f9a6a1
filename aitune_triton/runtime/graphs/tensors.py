"""The named tensors that go into a graph and come out of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Tensors = dict[str, torch.Tensor]
Runner = Callable[[Tensors], Tensors]
"""Runs a graph. It takes the inputs that it needs from those offered."""


def as_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Returns a tensor's array, forcing only where it must: that goes through four operators."""
    is_plain = tensor.is_cpu and not (tensor.requires_grad or tensor.is_neg() or tensor.is_conj())
    return tensor.numpy(force=not is_plain)
