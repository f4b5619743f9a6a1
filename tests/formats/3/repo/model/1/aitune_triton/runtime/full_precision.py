"""Makes a model whose weights are in bfloat16 compute in fp32, which holds each of their values exactly."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .values.discovery import walk

_HALF_DTYPES = (torch.bfloat16, torch.float16)
# PyTorch numbers hooks from 0 in each process. This one needs the same number at the build and on the server.
_HOOK_ID = -1


def convert_to_fp32(model: Any) -> None:
    """Converts the model in place: its 16-bit tensors, and the attributes that name their dtype."""
    for value in _parts_of(model):
        if _is_half(value):
            value.data = value.data.float()
        for name in _dtype_attributes(value):
            vars(value)[name] = torch.float32
    # The code around a layer may still cast what it hands over.
    for layer in _layers_with_weights(model):
        layer._forward_pre_hooks[_HOOK_ID] = inputs_in_fp32
        layer._forward_pre_hooks_with_kwargs[_HOOK_ID] = True


def is_converted(model: Any) -> bool:
    return any(_HOOK_ID in layer._forward_pre_hooks for layer in _layers_with_weights(model))


def inputs_in_fp32(_module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Converts the arguments of a layer. It is a forward pre-hook that has no other effect, so a graph may hold it."""
    return tuple(map(_in_fp32, args)), {name: _in_fp32(value) for name, value in kwargs.items()}


def precision_restorer(model: Any) -> Callable[[], None]:
    """Returns a function that undoes a later `convert_to_fp32` of the model."""
    parts = _parts_of(model)
    tensors = [(value, value.data) for value in parts if _is_half(value)]
    attributes = [(vars(value), name, vars(value)[name]) for value in parts for name in _dtype_attributes(value)]

    def restore() -> None:
        for tensor, data in tensors:
            tensor.data = data
        for table, name, dtype in attributes:
            table[name] = dtype
        for layer in _layers_with_weights(model):
            layer._forward_pre_hooks.pop(_HOOK_ID, None)
            layer._forward_pre_hooks_with_kwargs.pop(_HOOK_ID, None)

    return restore


@contextlib.contextmanager
def keeping_precision(model: Any) -> Iterator[None]:
    """Undoes, at its end, any `convert_to_fp32` of the model."""
    restore = precision_restorer(model)
    try:
        yield
    finally:
        restore()


def _parts_of(model: Any) -> list[Any]:
    return [value for _, value in walk({"": model})]


def _in_fp32(value: Any) -> Any:
    return value.float() if _is_half(value) else value


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _HALF_DTYPES


def _dtype_attributes(value: Any) -> list[str]:
    table = getattr(value, "__dict__", None)
    if not isinstance(table, dict) or isinstance(value, types.ModuleType):
        return []
    return [name for name, item in table.items() if isinstance(item, torch.dtype) and item in _HALF_DTYPES]


def _layers_with_weights(model: Any) -> list[torch.nn.Module]:
    modules = [value for value in _parts_of(model) if isinstance(value, torch.nn.Module)]
    # TorchScript takes no hooks.
    return [m for m in modules if list(m.parameters(recurse=False)) and not isinstance(m, torch.jit.ScriptModule)]
