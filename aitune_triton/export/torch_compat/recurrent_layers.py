"""Lets a trace pass a recurrent layer without fixing its length.

The layer stays one operator in the trace, which needs only the shapes of its results. PyTorch finds those by running
it step by step, which fixes the length, or as a compiled loop, which is slow and refuses some given states.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._decomp import global_decomposition_table


@contextlib.contextmanager
def recurrent_layers_by_shape() -> Iterator[None]:
    """Replaces the kernels that a trace runs for `nn.GRU` and `nn.LSTM`, until the end of the `with` block."""
    with contextlib.ExitStack() as stack:
        for operator in (torch.ops.aten.gru.input, torch.ops.aten.lstm.input):
            kernel = {torch._C.DispatchKey.CompositeImplicitAutograd: _placeholder_results}
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, kernel))
            stack.enter_context(
                mock.patch.dict(global_decomposition_table["post_autograd"], {operator: _placeholder_results})
            )
            operator._dispatch_cache.clear()
        yield


def _placeholder_results(
    steps: torch.Tensor, state: torch.Tensor | Sequence[torch.Tensor], *settings: Any
) -> tuple[torch.Tensor, ...]:
    """Returns NaNs in the shapes of the layer's results, so that no graph passes its proof if they ever get into it."""
    *_, is_bidirectional, is_batch_first = settings
    states = [state] if isinstance(state, torch.Tensor) else state
    length, rows = steps.shape[1::-1] if is_batch_first else steps.shape[:2]
    torch._check(rows == states[0].shape[1])
    output = steps.new_full((length, rows, states[0].shape[2] * (2 if is_bidirectional else 1)), math.nan)
    return output.transpose(0, 1) if is_batch_first else output, *(s.new_full(s.shape, math.nan) for s in states)
