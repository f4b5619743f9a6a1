"""One call of a module in a canonical form: by position or by keyword, with a default spelled out or not."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..specs import Node
from .class_names import ClassTable, name_of
from .dtypes import dtype_name
from .tree import UNREAD, Builder, Flattener, NotFlattenableError

_Parameter = inspect.Parameter
UnreadArgument = tuple[str, str]
"""An argument that no graph reads: its name, and that of its class."""


class Binder:
    """Names the arguments of a function, and calls it with named arguments."""

    def __init__(self, signature: inspect.Signature) -> None:
        self._signature = signature
        parameters = signature.parameters.values()
        self._rest = next((p.name for p in parameters if p.kind is _Parameter.VAR_POSITIONAL), None)
        self._keywords = next((p.name for p in parameters if p.kind is _Parameter.VAR_KEYWORD), None)
        self._only_by_position = [p.name for p in parameters if p.kind is _Parameter.POSITIONAL_ONLY]
        self._by_position = [p for p in parameters if p.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self._forms: dict[tuple[Any, ...], list[tuple[str, Any, Any]]] = {}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        arguments = dict(self._signature.bind(*args, **kwargs).arguments)
        extra = arguments.pop(self._keywords, {}) if self._keywords else {}
        return arguments | dict(sorted(extra.items()))

    def canonical(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Names a call's arguments, in the same way however they were passed.

        Numeric defaults are filled in, as they may become graph inputs; other defaults are left out.
        """
        if (form := (len(args), *kwargs)) not in self._forms:
            self._forms[form] = self._places(len(args), kwargs)
        values, arguments = (*args, *kwargs.values()), {}
        for name, place, default in self._forms[form]:
            value = default if place is None else values[place]
            if type(value) in (int, float) or not (value is default or (type(value) is str and value == default)):
                arguments[name] = value
        return arguments

    def _places(self, count: int, keywords: Iterable[str]) -> list[tuple[str, Any, Any]]:
        """Lists, for calls of one form, each argument's name, its place among the values given, and its default."""
        places = self.bind(range(count), {name: place for place, name in enumerate(keywords, count)})
        if self._rest in places:
            places[str(self._rest)] = slice(len(self._by_position), count)
        defaults = {name: parameter.default for name, parameter in self._signature.parameters.items()}
        names = [name for name, default in defaults.items() if name in places or type(default) in (int, float)]
        names += [name for name in places if name not in defaults]
        return [(name, places.get(name), defaults.get(name, _Parameter.empty)) for name in names]

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        kwargs = dict(arguments)
        rest = kwargs.pop(self._rest, ()) if self._rest else ()
        leading = self._by_position if rest else self._by_position[: len(self._only_by_position)]
        args = [kwargs.pop(parameter.name, parameter.default) for parameter in leading]
        return function(*args, *rest, **kwargs)


@dataclass(frozen=True)
class FlatCall:
    """A call, taken apart."""

    signature: Node
    """Equal for calls that can share a graph: structure, constants, dtypes, ranks, and what is empty."""
    parts: Flattener


def flatten_call(
    arguments: Mapping[str, Any], classes: ClassTable, unread: Collection[UnreadArgument] = ()
) -> FlatCall:
    """Takes a call apart. It does not look into the arguments that are known to be `unread`."""
    parts = Flattener(classes)
    structure = tuple(
        (name, parts.visit_argument(value, name, bool(unread) and (name, name_of(type(value))) in unread))
        for name, value in arguments.items()
    )
    tensors = tuple(map(_describe, parts.tensors, parts.tensor_paths))
    return FlatCall((structure, tensors, tuple(type(number).__name__ for number in parts.numbers)), parts)


def unread_arguments(signature: Node) -> set[UnreadArgument]:
    return {(name, node[1]) for name, node in signature[0] if node[0] == UNREAD}


def _describe(tensor: torch.Tensor, path: str) -> Node:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        raise NotFlattenableError(f"{path!r} is not a plain dense tensor; pass one")
    device = "cpu" if tensor.is_cpu else tensor.device.type  # Asking for the device makes an object.
    # Triton cannot declare an empty axis, so an empty tensor is part of the structure.
    return (dtype_name(tensor.dtype), device, tensor.ndim if tensor.numel() else tuple(tensor.shape))


def rebuild_call(
    signature: Node, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], classes: ClassTable
) -> dict[str, Any]:
    builder = Builder(classes, tensors, numbers)
    return {name: builder.build(node) for name, node in signature[0]}
