"""Makes a model whose weights have 16 bits compute in fp32, which holds each of their values exactly."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch

from .values.discovery import walk

HALF_DTYPES = (torch.bfloat16, torch.float16)


def convert_to_fp32(model: Any) -> None:
    """Converts the model in place: its tensors, and the attributes that name their dtype."""
    for _, value in list(walk({"": model})):
        if _is_half(value):
            value.data = value.data.float()
            continue
        for name in _dtype_attributes(value):
            vars(value)[name] = torch.float32
    # The code around a layer may still cast what it hands over.
    for layer in _layers_with_weights(model):
        layer.register_forward_pre_hook(inputs_in_fp32, with_kwargs=True)


def inputs_in_fp32(_module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Converts the arguments of a layer. It is a forward pre-hook that has no other effect, so a graph may hold it."""
    return tuple(map(in_fp32, args)), {name: in_fp32(value) for name, value in kwargs.items()}


def in_fp32(value: Any) -> Any:
    return value.float() if _is_half(value) else value


@contextlib.contextmanager
def keeping_precision(model: Any) -> Iterator[None]:
    """Undoes, at its end, any `convert_to_fp32` of the model."""
    values = [value for _, value in walk({"": model})]
    tensors = [(value, value.data) for value in values if _is_half(value)]
    attributes = [(vars(value), name, vars(value)[name]) for value in values for name in _dtype_attributes(value)]
    try:
        yield
    finally:
        for tensor, data in tensors:
            tensor.data = data
        for table, name, dtype in attributes:
            table[name] = dtype
        for layer in _layers_with_weights(model):
            for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is inputs_in_fp32]:
                del layer._forward_pre_hooks[key], layer._forward_pre_hooks_with_kwargs[key]


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in HALF_DTYPES


def _dtype_attributes(value: Any) -> list[str]:
    table = getattr(value, "__dict__", None)
    if not isinstance(table, dict) or isinstance(value, types.ModuleType):
        return []
    return [name for name, item in table.items() if isinstance(item, torch.dtype) and item in HALF_DTYPES]


def _layers_with_weights(model: Any) -> list[torch.nn.Module]:
    modules = [value for _, value in walk({"": model}) if isinstance(value, torch.nn.Module)]
    # TorchScript takes no hooks.
    return [m for m in modules if list(m.parameters(recurse=False)) and not isinstance(m, torch.jit.ScriptModule)]
